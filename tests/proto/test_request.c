/* Requests survive encoding and decoding. */
#include "proto/request.h"
#include "tests/support/unit.h"

static Colld__Submit *through_the_wire(const Colld__Submit *submit)
{
    uint8_t bytes[1024];
    assert_true(colld__submit__get_packed_size(submit) <= sizeof bytes);
    Colld__Submit *copy = colld__submit__unpack(NULL, colld__submit__pack(submit, bytes), bytes);
    assert_non_null(copy);
    return copy;
}

/* Random bytes throughout, so that a field which is added but not encoded is noticed. */
static void every_field_survives(void **state UNUSED)
{
    const struct shape shapes[SIDE_COUNT] = {{1, 5, NULL}, {3, 5, NULL}};
    for (uint64_t seed = 0; seed < 64; seed++) {
        struct request request, decoded;
        for (size_t i = 0; i < sizeof request; i++)
            ((uint8_t *)&request)[i] = (uint8_t)hash_mix(seed << 32, i);
        request.signature.reserved = 0;
        struct request_message message;
        request_encode(&message, &request, shapes);
        Colld__Submit *submit = through_the_wire(&message.submit);
        memset(&decoded, 0xee, sizeof decoded);
        request_decode(&decoded, submit);
        assert_memory_equal(&decoded, &request, sizeof request);
        assert_int_equal(submit->input->n_extents + submit->output->n_extents, 0);
        colld__submit__free_unpacked(submit, NULL);
    }
}

static void extents_travel_as_pairs(void **state UNUSED)
{
    const struct extent extents[] = {{9, 2}, {0, 0}, {(uint64_t)1 << 40, 7}};
    const uint64_t expected[] = {9, 2, 0, 0, (uint64_t)1 << 40, 7};
    const struct shape shapes[SIDE_COUNT] = {{1, 2, NULL}, {3, 7, extents}};
    struct request_message message;
    request_encode(&message, &(struct request){0}, shapes);
    Colld__Submit *submit = through_the_wire(&message.submit);
    assert_int_equal(submit->input->n_extents, 0);
    assert_int_equal(submit->output->n_extents, ARRAY_SIZE(expected));
    assert_memory_equal(submit->output->extents, expected, sizeof expected);
    colld__submit__free_unpacked(submit, NULL);
}

static void missing_buffers_are_empty(void **state UNUSED)
{
    const Colld__Submit submit = COLLD__SUBMIT__INIT;
    struct request request, empty = {0};
    memset(&request, 0xee, sizeof request);
    request_decode(&request, &submit);
    assert_memory_equal(&request, &empty, sizeof request);
    assert_false(request_is_staged(&request));
    request.buffers[SIDE_OUTPUT].slot_bytes = 64;
    assert_true(request_is_staged(&request));
}

/* Cut to a byte, 257 would be a valid 1. */
static void invalid_values_stay_invalid(void **state UNUSED)
{
    for (int field = 0; field < 3; field++) {
        Colld__Submit submit = COLLD__SUBMIT__INIT;
        uint32_t *fields[] = {&submit.collective, &submit.dtype, &submit.op};
        *fields[field] = 257;
        struct request request;
        struct error err;
        request_decode(&request, &submit);
        assert_int_not_equal(signature_validate(&request.signature, 1, &err), COLL_OK);
    }
}

static void op_queues_pair_up(void **state UNUSED)
{
    enum { SIZE = 5, SELF = 3 };
    unsigned used = 1U << COLLECTIVE_OP_QUEUE;
    for (uint32_t i = 0; i < 2 * SIZE; i++) {
        uint32_t peer = i / 2, op_queue = op_queue_with(peer, i % 2);
        used |= 1U << op_queue;
        assert_int_equal(op_queue_peer(op_queue), peer);
        assert_int_equal(op_queue_receives(op_queue), i % 2);
        assert_int_equal(op_queue_opposite(op_queue, SELF), op_queue_with(SELF, i % 2 == 0));
        assert_int_equal(op_queue_opposite(op_queue_opposite(op_queue, SELF), peer), op_queue);
    }
    assert_int_equal(used, (1U << op_queue_count(SIZE)) - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_field_survives),      cmocka_unit_test(extents_travel_as_pairs),
        cmocka_unit_test(missing_buffers_are_empty), cmocka_unit_test(invalid_values_stay_invalid),
        cmocka_unit_test(op_queues_pair_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
