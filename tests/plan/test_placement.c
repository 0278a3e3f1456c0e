/* How ranks map to nodes and members. */
#include "plan/placement.h"
#include "proto/limits.h"
#include "tests/support/unit.h"

static void ranks_are_grouped_by_node(void **state UNUSED)
{
    const uint32_t node_of[] = {0, 1, 0, 2, 1, 0};
    const uint32_t member_of[] = {0, 0, 1, 0, 1, 2}, ranks[] = {0, 2, 5, 1, 4, 3};
    CLEANUP(placement_clear) struct placement placement;
    assert_true(placement_init(&placement, node_of, ARRAY_SIZE(node_of)));
    assert_int_equal(placement.node_count, 3);
    assert_memory_equal(placement.node_of, node_of, sizeof node_of);
    assert_memory_equal(placement.member_of, member_of, sizeof member_of);
    assert_memory_equal(placement.ranks, ranks, sizeof ranks);
    for (uint32_t node = 0; node < 3; node++)
        assert_int_equal(placement_members(&placement, node), 3 - node);
    assert_int_equal(placement_ranks(&placement, 1)[1], 4);
}

static bool accepts(const uint32_t *node_of, uint32_t size)
{
    CLEANUP(placement_clear) struct placement placement;
    if (!placement_init(&placement, node_of, size))
        return false;
    for (uint32_t rank = 0; rank < size; rank++) {
        assert_true(placement.member_of[rank] < placement_members(&placement, node_of[rank]));
        assert_int_equal(placement_ranks(&placement, node_of[rank])[placement.member_of[rank]],
                         rank);
    }
    return true;
}

static void nodes_must_be_numbered_by_lowest_rank(void **state UNUSED)
{
    assert_true(accepts((uint32_t[]){0}, 1));
    assert_false(accepts((uint32_t[]){0}, 0));
    assert_false(accepts((uint32_t[]){1}, 1));
    assert_false(accepts((uint32_t[]){0, 2, 1}, 3));
    assert_false(accepts((uint32_t[]){0, UINT32_MAX}, 2));
}

static void limits_are_exact(void **state UNUSED)
{
    static uint32_t node_of[MAX_RANKS + 1];
    assert_true(accepts(node_of, MAX_LOCAL_RANKS));
    assert_false(accepts(node_of, MAX_LOCAL_RANKS + 1));
    for (uint32_t rank = 0; rank <= MAX_RANKS; rank++)
        node_of[rank] = rank;
    assert_true(accepts(node_of, MAX_RANKS));
    assert_false(accepts(node_of, MAX_RANKS + 1));
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        node_of[rank] = rank % (MAX_RANKS / MAX_LOCAL_RANKS);
    assert_true(accepts(node_of, MAX_RANKS));
    node_of[MAX_RANKS - 1] = 0;
    assert_false(accepts(node_of, MAX_RANKS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_are_grouped_by_node),
        cmocka_unit_test(nodes_must_be_numbered_by_lowest_rank),
        cmocka_unit_test(limits_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
