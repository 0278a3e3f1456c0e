/* Which spares a grow or a repair takes, and when orphans may take any. */
#include "daemon/coordinator/repair.h"
#include "daemon/coordinator/vacancies.h"

#include <ctype.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define MOST 16
#define FIRST_GLOBAL_RANK 10

static struct node_conn hosts[26];

/*
 * `ranks` has each rank's node, as a capital if the rank is lost. `spares` has each spare's node,
 * and after it the rank that it claims, if any. Returns the rank of each spare, or - for none.
 */
static const char *fill(const char *ranks, const char *spares, bool keeps_placement)
{
    static char result[MOST];
    struct joiner joiners[MOST] = {0};
    struct spare offered[MOST];
    uint32_t node_of[MOST], global_ranks[MOST], size = (uint32_t)strlen(ranks), count = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        node_of[rank] = (uint32_t)(tolower(ranks[rank]) - 'a');
        global_ranks[rank] = FIRST_GLOBAL_RANK + rank;
        joiners[rank].node_conn = islower(ranks[rank]) ? &hosts[node_of[rank]] : NULL;
    }
    for (; *spares; spares++)
        if (isdigit(*spares))
            offered[count - 1].claim = &global_ranks[*spares - '0'];
        else
            offered[count++] = (struct spare){.node_conn = &hosts[*spares - 'a']};
    struct vacancies vacancies = {joiners, global_ranks, keeps_placement ? node_of : NULL, size};
    if (!vacancies_fill(&vacancies, offered, count))
        return "none";
    for (uint32_t i = 0; i < count; i++)
        result[i] = (char)(offered[i].rank == NO_VACANCY ? '-' : '0' + offered[i].rank);
    result[count] = '\0';
    return result;
}

static void the_oldest_spares_take_the_lowest_ranks(UNUSED void **state)
{
    assert_string_equal(fill("aAbB", "zba", false), "13-");
    assert_string_equal(fill("aAbB", "z", false), "none");
}

static void a_spare_with_a_claim_takes_that_rank_or_none(UNUSED void **state)
{
    assert_string_equal(fill("aAAA", "aa3aa1", false), "23-1");
    assert_string_equal(fill("aAa", "a2a", false), "-1");
    assert_string_equal(fill("aAa", "a2", false), "none");
    assert_string_equal(fill("aAb", "b1a", true), "-1");
}

static void a_rank_is_replaced_on_its_node(UNUSED void **state)
{
    assert_string_equal(fill("aAbB", "zbaa", true), "-31-");
    assert_string_equal(fill("aAbB", "aaz", true), "none");
}

static void a_node_is_replaced_by_one_new_node(UNUSED void **state)
{
    assert_string_equal(fill("aBB", "aayzz", true), "---12");
    assert_string_equal(fill("aBB", "zyz", true), "1-2");
    assert_string_equal(fill("aBB", "yz", true), "none");
    assert_string_equal(fill("aBC", "zz", true), "none");
    assert_string_equal(fill("aBC", "zzy", true), "1-2");
}

static void a_small_node_leaves_a_large_one_its_spares(UNUSED void **state)
{
    assert_string_equal(fill("aBCC", "yyz", true), "231");
}

/* Of a one-node communicator. v is an orphan with a vote, d one in doubt, and o one without. */
static bool orphans_have_quorum(const char *ranks)
{
    Colld__Peer__Repair said = COLLD__PEER__REPAIR__INIT;
    Colld__Peer__JoinRequest request = COLLD__PEER__JOIN_REQUEST__INIT;
    request.size = (uint32_t)strlen(ranks);
    request.repair = &said;
    CLEANUP(free_pointer) struct repair *repair = repair_new(&request);
    for (; request.rank < request.size; request.rank++) {
        char kind = ranks[request.rank];
        said.daemon_exited = kind != 'o';
        said.in_doubt = kind == 'd';
        assert_true(repair_admit(repair, &request));
        assert_true(kind != '-' || repair_dismiss_orphan(repair, request.rank));
    }
    return repair_has_quorum(repair);
}

static void orphans_need_a_majority_of_one_kind(UNUSED void **state)
{
    assert_true(orphans_have_quorum("-vv"));
    assert_true(orphans_have_quorum("v-v-"));
    assert_true(orphans_have_quorum("-dd"));
    assert_false(orphans_have_quorum("-vv-"));
    assert_false(orphans_have_quorum("-vo"));
    assert_false(orphans_have_quorum("-ddv")); /* Rank 0 and a spare for rank 3 may go on. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_oldest_spares_take_the_lowest_ranks),
        cmocka_unit_test(a_spare_with_a_claim_takes_that_rank_or_none),
        cmocka_unit_test(a_rank_is_replaced_on_its_node),
        cmocka_unit_test(a_node_is_replaced_by_one_new_node),
        cmocka_unit_test(a_small_node_leaves_a_large_one_its_spares),
        cmocka_unit_test(orphans_need_a_majority_of_one_kind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
