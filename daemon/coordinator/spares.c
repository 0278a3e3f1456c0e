#include "daemon/coordinator/spares.h"

#include "daemon/coordinator/vacancies.h"

bool rendezvous_wants_spares(const struct rendezvous *rendezvous)
{
    const struct repair *repair = rendezvous->repair;
    return rendezvous->arrived < rendezvous->size &&
           (repair ? repair_has_quorum(repair) && !repair_awaits_orphans(repair)
                   : rendezvous->arrived >= rendezvous->size - rendezvous->vacancies);
}

static void spare_refuse(struct rendezvous *spare, const struct rendezvous *rendezvous)
{
    struct error err;
    error_format(&err, COLL_ERR_MISMATCH,
                 "join \"%s\": this spare passed flags %#x, but the ranks passed flags "
                 "%#x; " FLAGS_ADVICE,
                 spare->shown, spare->flags, rendezvous->flags);
    rendezvous_free(spare, &err);
}

/* Lists the oldest of those that wait for it, and returns how many. */
static size_t rendezvous_find_spares(const struct rendezvous *rendezvous,
                                     struct rendezvous *found[MAX_RANKS])
{
    size_t count = 0;
    list_for_each(struct rendezvous, spare, rendezvous_all(), node) {
        if (!spare->spare || !rendezvous_key_equal_but_for_launch(&spare->key, &rendezvous->key))
            continue;
        if (spare->flags != rendezvous->flags)
            spare_refuse(spare, rendezvous);
        else if (count < MAX_RANKS)
            found[count++] = spare;
    }
    return count;
}

void rendezvous_take_spares(struct rendezvous *rendezvous)
{
    static struct rendezvous *found[MAX_RANKS];
    static struct spare spares[MAX_RANKS];
    const struct repair *repair = rendezvous->repair;
    struct vacancies vacancies = {rendezvous->joiners, rendezvous->global_ranks,
                                  repair ? repair->node_of : NULL, rendezvous->size};
    size_t count = rendezvous_find_spares(rendezvous, found);
    if (count < rendezvous->size - rendezvous->arrived)
        return;
    for (size_t i = 0; i < count; i++)
        spares[i] = (struct spare){found[i]->joiners[0].node_conn, found[i]->global_ranks, 0};
    bool filled = vacancies_fill(&vacancies, spares, count);
    vacancies.node_of = NULL;
    if (!filled &&
        (!repair || repair->keeps_placement || !vacancies_fill(&vacancies, spares, count)))
        return;
    for (size_t i = 0; i < count; i++) {
        if (spares[i].rank == NO_VACANCY)
            continue;
        rendezvous_place(rendezvous, spares[i].rank, found[i]->joiners[0]);
        rendezvous_free(found[i], NULL);
    }
}
