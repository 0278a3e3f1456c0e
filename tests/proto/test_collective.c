/* The tables of collectives, types and ops, and signatures. */
#include "proto/collective/collective.h"
#include "proto/limits.h"
#include "tests/support/unit.h"

static void buffers_have_their_blocks(void **state UNUSED)
{
    /* Of five ranks: the root's input and output, then another rank's. */
    static const uint32_t blocks[COLLECTIVE_COUNT][4] = {
        [COLLECTIVE_BARRIER] = {0, 0, 0, 0},        [COLLECTIVE_ALLREDUCE] = {1, 1, 1, 1},
        [COLLECTIVE_REDUCE] = {1, 1, 1, 0},         [COLLECTIVE_BROADCAST] = {1, 1, 0, 1},
        [COLLECTIVE_REDUCE_SCATTER] = {5, 1, 5, 1}, [COLLECTIVE_REDUCE_SCATTERV] = {5, 1, 5, 1},
        [COLLECTIVE_ALLGATHER] = {1, 5, 1, 5},      [COLLECTIVE_ALLGATHERV] = {1, 5, 1, 5},
        [COLLECTIVE_GATHER] = {1, 5, 1, 0},         [COLLECTIVE_GATHERV] = {1, 5, 1, 0},
        [COLLECTIVE_SCATTER] = {5, 1, 0, 1},        [COLLECTIVE_SCATTERV] = {5, 1, 0, 1},
        [COLLECTIVE_ALLTOALL] = {5, 5, 5, 5},       [COLLECTIVE_ALLTOALLV] = {5, 5, 5, 5},
        [COLLECTIVE_TRANSFER] = {1, 0, 0, 1},
    };
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
        struct signature signature = {.collective = (uint8_t)collective, .root = 2};
        const uint32_t *row = blocks[collective];
        for (int i = 0; i < 4; i++)
            assert_int_equal(signature_blocks(&signature, i % 2, i < 2 ? 2 : 4, 5), row[i]);
        assert_int_equal(signature_most_blocks(&signature, 5), row[0] == 5 || row[1] == 5 ? 5 : 1);
        assert_int_equal(collective_is_rooted(signature_traits(&signature)),
                         row[0] != row[2] || row[1] != row[3]);
    }
}

static void signatures_differ_in_any_byte(void **state UNUSED)
{
    const struct signature original = {512, 1, 2, 3, COLLECTIVE_REDUCE, COLL_INT32, COLL_MAX, 0};
    for (size_t i = 0; i < sizeof original; i++) {
        struct signature copy = original;
        assert_true(signature_equal(&original, &copy));
        ((uint8_t *)&copy)[i] ^= 0x10;
        assert_false(signature_equal(&original, &copy));
    }
}

static void assert_refused(struct signature signature, coll_status status, const char *text)
{
    struct error err;
    assert_int_equal(signature_validate(&signature, 4, &err), status);
    assert_contains(err.text, text);
}

static void check_names_the_bad_argument(void **state UNUSED)
{
    assert_refused((struct signature){.collective = COLLECTIVE_COUNT}, COLL_ERR_UNSUPPORTED,
                   "is unknown");
    assert_refused((struct signature){.dtype = DTYPE_COUNT}, COLL_ERR_INVALID, "dtype");
    assert_refused((struct signature){.op = OP_COUNT}, COLL_ERR_INVALID, "op is not");
    assert_refused((struct signature){.dtype = COLL_BFLOAT16, .op = COLL_BXOR}, COLL_ERR_INVALID,
                   "op bxor needs an integer type, not bfloat16");
    assert_refused((struct signature){.root = 4}, COLL_ERR_INVALID,
                   "root 4 is not a rank from 0 to 3");
    assert_refused((struct signature){.root = (uint32_t)-1}, COLL_ERR_INVALID, "root -1 ");
}

static void only_bitwise_ops_need_integers(void **state UNUSED)
{
    for (unsigned dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (unsigned op = 0; op < OP_COUNT; op++) {
            struct signature signature = {.dtype = (uint8_t)dtype, .op = (uint8_t)op, .root = 3};
            struct error err;
            bool legal = op_name(op)[0] != 'b' || strstr(dtype_name(dtype), "int");
            assert_int_equal(signature_validate(&signature, 4, &err),
                             legal ? COLL_OK : COLL_ERR_INVALID);
        }
    }
    assert_null(dtype_name(DTYPE_COUNT));
    assert_null(op_name(OP_COUNT));
}

static void descriptions_give_what_must_agree(void **state UNUSED)
{
    static const struct {
        struct signature signature;
        const char *text;
    } cases[] = {
        {{.collective = COLLECTIVE_BARRIER}, "called barrier"},
        {{.collective = COLLECTIVE_BARRIER, .refused = 1}, "called barrier, after 1 refused call"},
        {{512, .collective = COLLECTIVE_ALLREDUCE, .dtype = COLL_FLOAT32},
         "called allreduce with 512 float32, op sum"},
        {{1, .refused = 2, .root = 3, .collective = COLLECTIVE_REDUCE, .op = COLL_MIN},
         "called reduce with 1 int8, op min, root 3, after 2 refused calls"},
        {{9, .digest = 0xab, .collective = COLLECTIVE_ALLREDUCE},
         "called allreduce with 9 int8 fused from a group (digest 000000ab), op sum"},
        {{7, .digest = 0xcd, .collective = COLLECTIVE_ALLGATHERV},
         "called allgatherv with counts of up to 7 int8 (digest 000000cd)"},
        {{.root = 1, .collective = COLLECTIVE_GATHERV}, "called gatherv with int8, root 1"},
        {{4, .root = 1, .collective = COLLECTIVE_TRANSFER}, "called send/recv with 4 int8"},
        {{.collective = 200}, "made a call that this daemon does not know"},
        {{.dtype = 200}, "made a call that this daemon does not know"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        char text[128] = "";
        signature_describe(&cases[i].signature, cases[i].signature.root, text, sizeof text);
        assert_string_equal(text, cases[i].text);
    }
}

static uint64_t span(uint32_t blocks, uint64_t count, const struct extent *extents)
{
    return shape_span(&(struct shape){blocks, count, extents}, COLL_FLOAT64);
}

static void spans_end_at_the_last_element(void **state UNUSED)
{
    const struct extent extents[] = {{20, 5}, {UINT64_MAX, 0}, {3, 7}};
    assert_int_equal(span(0, UINT64_MAX, NULL), 0);
    assert_int_equal(span(3, 0, NULL), 0);
    assert_int_equal(span(3, 10, NULL), 240);
    assert_int_equal(span(3, 7, extents), 200);
    assert_int_equal(shape_offset(&(struct shape){3, 10, NULL}, 2), 20);
    assert_int_equal(shape_offset(&(struct shape){3, 7, extents}, 2), 3);
    assert_int_equal(shape_count(&(struct shape){3, 7, extents}, 0), 5);
}

static void spans_do_not_overflow(void **state UNUSED)
{
    const uint64_t most = MAX_BUFFER_BYTES / 8;
    assert_int_equal(span(1, most, NULL), MAX_BUFFER_BYTES);
    assert_int_equal(span(1, most + 1, NULL), UINT64_MAX);
    assert_int_equal(span(2, most / 2 + 1, NULL), UINT64_MAX);
    assert_int_equal(span(MAX_RANKS, MAX_BUFFER_BYTES, NULL), UINT64_MAX);
    /* These would wrap to 0. */
    assert_int_equal(span(1, (uint64_t)1 << 61, NULL), UINT64_MAX);
    assert_int_equal(span(4, (uint64_t)1 << 62, NULL), UINT64_MAX);
    assert_int_equal(span(1, 1, &(struct extent){UINT64_MAX, 1}), UINT64_MAX);
    assert_int_equal(span(1, 1, &(struct extent){1, UINT64_MAX}), UINT64_MAX);

    assert_int_equal(span(1, 1, &(struct extent){most - 1, 1}), MAX_BUFFER_BYTES);
    assert_int_equal(span(1, 1, &(struct extent){most, 1}), UINT64_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_have_their_blocks),
        cmocka_unit_test(signatures_differ_in_any_byte),
        cmocka_unit_test(check_names_the_bad_argument),
        cmocka_unit_test(only_bitwise_ops_need_integers),
        cmocka_unit_test(descriptions_give_what_must_agree),
        cmocka_unit_test(spans_end_at_the_last_element),
        cmocka_unit_test(spans_do_not_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
