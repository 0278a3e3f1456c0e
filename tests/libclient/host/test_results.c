/* The arithmetic contract from outside: known results, and bits that depend on nothing else. */
#include "tests/support/reference.h"
#include "tests/support/results.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <fenv.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

static void test_known_results(struct test_rank *self)
{
    results_check(self, &memory_heap);
    results_check(self, &memory_shared);
}

static void test_same_bits(struct test_rank *self)
{
    struct test_rank daemon_lane = *self;
    setenv("COLL_LANE", "daemon", 1);
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &daemon_lane.client));
    CHECK_OK(rank_join(&daemon_lane, "daemon-lane", NULL));
    results_check_same_bits(self, &daemon_lane, MEMORIES(&memory_heap, &memory_shared), 3 * MIB);
    coll_disconnect(daemon_lane.client);
}

/* With 1 + 2^-24, rounding upward shows. With subnormals, flushing does. */
static void test_callers_float_mode(struct test_rank *self)
{
    static const uint32_t inputs[2][2] = {{0x3f800000, 1}, {0x33800000, 1}};
    fesetround(FE_UPWARD);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
    for (size_t count = 2; count < MIB; count *= 300) {
        check_case("%zu float32", count);
        uint32_t values[2] = {inputs[self->rank][0], inputs[self->rank][1]};
        struct reduction_call call = {&memory_heap, COLL_FLOAT32, COLL_SUM, .count = count};
        values_allreduce(self, &call, values, 2);
        CHECK(values[0] == 0x3f800000 && values[1] == 2);
        CHECK(fegetround() == FE_UPWARD);
    }
}

/* Integers are exact in any order; floats need only agree between the ranks. */
static void test_any_order(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "any", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    for (size_t count = 50; count < MIB; count *= 100) {
        trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = count});
        float values[50];
        float all[MAX_COMM_SIZE][50];
        for (size_t i = 0; i < ARRAY_SIZE(values); i++)
            values[i] = 1 + (float)random_below(&self->own, 1000000) / 7;
        struct reduction_call call = {&memory_heap, COLL_FLOAT32, COLL_SUM, .count = count};
        values_allreduce(self, &call, values, ARRAY_SIZE(values));
        CHECK_OK(coll_allgather(self->comm, values, all, ARRAY_SIZE(values), COLL_FLOAT32, NULL));
        for (int rank = 0; rank < self->size; rank++)
            for (size_t i = 0; i < ARRAY_SIZE(values); i++)
                CHECK(all[rank][i] == values[i]);
    }
}

/* 256 + 1 + 1 + 1, where the first node's 257 becomes 256 if it is rounded. */
static void sum_check(const struct test_rank *self, coll_comm *comm, double expected)
{
    uint16_t value = (uint16_t)reference_encode(self->rank ? 1 : 256, COLL_BFLOAT16);
    CHECK_OK(coll_allreduce(comm, &value, &value, 1, COLL_BFLOAT16, COLL_SUM, NULL));
    CHECK(reference_decode(value, COLL_BFLOAT16) == expected);
}

static void test_order_variable(struct test_rank *self)
{
    setenv("COLL_ORDER", "fast", 1);
    CHECK_FAILS(rank_join(self, "refused", NULL), COLL_ERR_INVALID, "COLL_ORDER", "fast");
    setenv("COLL_ORDER", "any", 1);
    CHECK_OK(rank_join(self, "any", NULL));
    sum_check(self, self->comm, 258);
    struct test_rank wide =
        rank_join_another(self, "wide", &(coll_comm_options){.flags = COLL_FLOAT32_PARTIALS});
    sum_check(self, wide.comm, 260);

    setenv("COLL_ORDER", "fixed", 1);
    struct test_rank fixed = rank_join_another(self, "fixed", NULL);
    sum_check(self, fixed.comm, 260);
    coll_comm *part, *survivors, *grown;
    CHECK_OK(coll_comm_split(self->comm, 0, 0, NULL, &part));
    sum_check(self, part, 258);
    CHECK_OK(coll_comm_shrink(part, NULL, &survivors));
    sum_check(self, survivors, 258);

    char name[COMM_NAME_SIZE];
    coll_comm_options any = {.size = sizeof any, .flags = COLL_ORDER_ANY};
    if (self->rank < 3)
        CHECK_OK(
            coll_comm_join(self->client, comm_name_for(name, "few"), self->rank, 3, &any, &part));
    comm_name_for(name, "spares");
    CHECK_OK(self->rank == 3 ? coll_comm_join_spare(self->client, name, &any, &grown)
                             : coll_comm_grow(part, name, 1, NULL, &grown));
    sum_check(self, grown, 258);
}

/* The group's calls are fused, and one reads what the request before it has yet to write. */
static void test_fused_calls_follow_a_request(struct test_rank *self)
{
    int32_t first = 1, second = 1;
    coll_request *request;
    if (self->rank) {
        rank_meet(self);
        usleep(20000);
    }
    CHECK_OK(coll_allreduce(self->comm, &first, &first, 1, COLL_INT32, COLL_SUM,
                            &(coll_call){sizeof(coll_call), .request = &request}));
    if (!self->rank)
        rank_meet(self);
    CHECK_OK(coll_group_start());
    CHECK_OK(coll_allreduce(self->comm, &first, &first, 1, COLL_INT32, COLL_SUM, NULL));
    CHECK_OK(coll_allreduce(self->comm, &second, &second, 1, COLL_INT32, COLL_SUM, NULL));
    CHECK_OK(coll_group_end());
    CHECK_OK(coll_request_wait(request));
    CHECK_THAT(first == 4 && second == 2, "the sums are %d and %d", first, second);
}

static const struct test tests[] = {
    {"fused-calls-follow-a-request", test_fused_calls_follow_a_request, "aa AA ab", 0},
    {"known-results", test_known_results, "aa AA ab aaaa AAAA aabb abac abcd aaaaa AAAAA aabbc", 0},
    {"same-bits", test_same_bits, "aaa aaaaa aab abcab", 0},
    {"callers-float-mode", test_callers_float_mode, "aa AA ab", 0},
    {"any-order", test_any_order, "aaa abca", TEST_UNJOINED},
    {"order-variable", test_order_variable, "aabb", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
