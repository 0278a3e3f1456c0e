/* The small helpers of util.h, and lists. */
#include "base/list.h"
#include "tests/support/unit.h"

struct item {
    char letter;
    struct list node;
};

static void assert_spells(const struct list *list, const char *expected)
{
    char text[8] = "";
    size_t length = 0;
    list_for_each(struct item, item, list, node) {
        assert_ptr_equal(item->node.next->previous, &item->node);
        text[length++] = item->letter;
    }
    assert_string_equal(text, expected);
    assert_int_equal(list_empty(list), !length);
}

static void list_keeps_its_order(void **state UNUSED)
{
    struct item items[] = {{.letter = 'a'}, {.letter = 'b'}, {.letter = 'c'}};
    struct list list;
    list_init(&list);
    assert_spells(&list, "");
    assert_null(list_first(&list, struct item, node));
    for (size_t i = 0; i < ARRAY_SIZE(items); i++)
        list_append(&list, &items[i].node);
    assert_spells(&list, "abc");

    list_remove(&items[1].node);
    assert_true(list_empty(&items[1].node));
    list_remove(&items[1].node);
    assert_spells(&list, "ac");
    list_append(&list, &items[1].node);
    list_remove(&items[0].node);
    assert_spells(&list, "cb");
    assert_ptr_equal(list_first(&list, struct item, node), &items[2]);
}

static void loop_may_destroy_the_current_item(void **state UNUSED)
{
    struct item items[5];
    struct list list;
    list_init(&list);
    for (size_t i = 0; i < ARRAY_SIZE(items); i++) {
        items[i].letter = (char)('a' + i);
        list_append(&list, &items[i].node);
    }
    list_for_each(struct item, item, &list, node) {
        if ((item - items) % 2 == 0) {
            list_remove(&item->node);
            memset(item, 0xff, sizeof *item);
        }
    }
    assert_spells(&list, "bd");
}

static void rounding_does_not_overflow(void **state UNUSED)
{
    assert_int_equal(divide_up(0, 8), 0);
    assert_int_equal(divide_up(8, 8), 1);
    assert_int_equal(divide_up(9, 8), 2);
    assert_int_equal(divide_up(UINT64_MAX, 2), (uint64_t)1 << 63);
    assert_int_equal(round_up(7, 3), 9);
    assert_int_equal(round_up(9, 3), 9);
    for (unsigned shift = 0; shift < 64; shift++) {
        uint64_t power = (uint64_t)1 << shift;
        assert_int_equal(power_of_two_floor(power), power);
        assert_int_equal(power_of_two_floor(power + (power - 1)), power);
    }
}

static void ranges_do_not_wrap(void **state UNUSED)
{
    assert_true(range_fits(0, 10, 10));
    assert_true(range_fits(10, 0, 10));
    assert_false(range_fits(1, 10, 10));
    assert_false(range_fits(11, 0, 10));
    assert_false(range_fits(2, UINT64_MAX, 10));
    assert_false(range_fits(UINT64_MAX, 2, 10));
}

/* Digests cross the network, so the hash must not change: this is SplitMix64's first output. */
static void hash_is_splitmix(void **state UNUSED)
{
    assert_int_equal(hash_mix(0, 0), 0xe220a8397b1dcdafU);
    assert_int_not_equal(hash_mix(hash_mix(0, 1), 2), hash_mix(hash_mix(0, 2), 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(list_keeps_its_order),
        cmocka_unit_test(loop_may_destroy_the_current_item),
        cmocka_unit_test(rounding_does_not_overflow),
        cmocka_unit_test(ranges_do_not_wrap),
        cmocka_unit_test(hash_is_splitmix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
