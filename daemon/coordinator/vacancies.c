#include "daemon/coordinator/vacancies.h"

#include "base/text.h"

struct choice {
    const struct vacancies *vacancies;
    struct spare *spares, *end;
    const struct node_conn *hosts[MAX_RANKS]; /* [node]: NULL while it has no rank */
    uint32_t lost[MAX_RANKS];                 /* [node]: its vacancies */
};

static uint32_t choice_node(const struct choice *choice, uint32_t rank)
{
    return choice->vacancies->node_of ? choice->vacancies->node_of[rank] : 0;
}

/* `host` is NULL for any. */
static bool rank_fill(const struct choice *choice, uint32_t rank, const struct node_conn *host)
{
    struct spare *chosen = NULL;
    for (struct spare *spare = choice->spares; spare < choice->end; spare++) {
        if (spare->rank != NO_VACANCY || (host && spare->node_conn != host))
            continue;
        if (spare->claim && *spare->claim == global_rank(choice->vacancies->global_ranks, rank)) {
            chosen = spare;
            break;
        }
        chosen = chosen || spare->claim ? chosen : spare;
    }
    if (chosen)
        chosen->rank = rank;
    return chosen;
}

/* Fills the vacancies of the node whose first one this is, or else none. */
static bool node_fill(const struct choice *choice, uint32_t first, const struct node_conn *host)
{
    uint32_t node = choice_node(choice, first);
    bool filled = true;
    for (uint32_t rank = first; filled && rank < choice->vacancies->size; rank++)
        filled = choice->vacancies->joiners[rank].node_conn || choice_node(choice, rank) != node ||
                 rank_fill(choice, rank, host);
    for (struct spare *spare = choice->spares; !filled && spare < choice->end; spare++)
        if (spare->rank != NO_VACANCY && choice_node(choice, spare->rank) == node)
            spare->rank = NO_VACANCY;
    return filled;
}

static bool host_is_unused(const struct choice *choice, const struct node_conn *host)
{
    for (uint32_t node = 0; node < choice->vacancies->size; node++)
        if (choice->hosts[node] == host)
            return false;
    return true;
}

/* A node that has lost all of its ranks is replaced by one that has none of the others. */
static bool node_replace(struct choice *choice, uint32_t first)
{
    const struct node_conn *tried = NULL;
    for (const struct spare *spare = choice->spares; spare < choice->end; spare++) {
        if (spare->rank != NO_VACANCY || spare->node_conn == tried)
            continue;
        tried = spare->node_conn;
        if (host_is_unused(choice, tried) && node_fill(choice, first, tried)) {
            choice->hosts[choice_node(choice, first)] = tried;
            return true;
        }
    }
    return false;
}

/* The largest come first, so that a small node does not take the only host that has enough. */
static int ranks_compare(const void *first, const void *second, void *context)
{
    const struct choice *choice = context;
    uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    uint32_t of_a = choice->lost[choice_node(choice, a)],
             of_b = choice->lost[choice_node(choice, b)];
    return of_a != of_b ? (int)of_b - (int)of_a : (int)a - (int)b;
}

/* Lists the first vacancy of each node that has any, and returns how many. */
static uint32_t choice_survey(struct choice *choice, uint32_t *firsts)
{
    const struct vacancies *vacancies = choice->vacancies;
    uint32_t count = 0;
    memset(choice->hosts, 0, vacancies->size * sizeof(struct node_conn *));
    memset(choice->lost, 0, vacancies->size * sizeof *choice->lost);
    for (uint32_t rank = 0; rank < vacancies->size; rank++) {
        const struct node_conn *host = vacancies->joiners[rank].node_conn;
        if (host && vacancies->node_of)
            choice->hosts[vacancies->node_of[rank]] = host;
        if (!host && !choice->lost[choice_node(choice, rank)]++)
            firsts[count++] = rank;
    }
    qsort_r(firsts, count, sizeof *firsts, ranks_compare, choice);
    return count;
}

bool vacancies_fill(const struct vacancies *vacancies, struct spare *spares, size_t count)
{
    static struct choice choice;
    static uint32_t firsts[MAX_RANKS];
    choice.vacancies = vacancies;
    choice.spares = spares;
    choice.end = spares + count;
    for (size_t i = 0; i < count; i++)
        spares[i].rank = NO_VACANCY;
    bool filled = true;
    for (uint32_t i = 0, nodes = choice_survey(&choice, firsts); filled && i < nodes; i++) {
        const struct node_conn *host = choice.hosts[choice_node(&choice, firsts[i])];
        filled = vacancies->node_of && !host ? node_replace(&choice, firsts[i])
                                             : node_fill(&choice, firsts[i], host);
    }
    return filled;
}
