/* Dispatch and combine on host memory. */
#include "tests/support/layer.h"
#include "tests/support/suite.h"

static coll_status host_finish(struct test_rank *self)
{
    return coll_comm_error(self->comm);
}

static const struct layer_mode blocking = {&memory_heap, .finish = host_finish};

static void test_results(struct test_rank *self)
{
    layers_check_results(self, &blocking);
}

static void test_overlap(struct test_rank *self)
{
    layers_check_overlap(self, &blocking);
}

/* A node with one rank has no exchange of its own, but must pause at the same step as the others.
 */
static void test_transfer_in_between(struct test_rank *self)
{
    struct layer layer = layer_small(self, &memory_heap);
    int word = self->rank ? 0 : 7;
    layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, 1);
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    layer.combine.flags = COLL_SEND_ONLY;
    CHECK_OK(coll_combine(layer.experts, &layer.combine, NULL));
    if (self->rank < 2) {
        CHECK_OK(self->rank ? coll_recv(self->comm, &word, 1, COLL_INT32, 0, NULL)
                            : coll_send(self->comm, &word, 1, COLL_INT32, 1, NULL));
        CHECK(word == 7);
    }
    CHECK_OK(coll_experts_receive(layer.experts, layer.combine.handle, NULL));
    layer_check_combine(&layer);
    layer_close(&layer);
}

static void test_traffic(struct test_rank *self)
{
    layers_check_traffic(self, &blocking);
}

static void test_narrow_partials(struct test_rank *self)
{
    layers_check_narrow_partials(self, &blocking);
}

static void test_faults(struct test_rank *self)
{
    layers_check_faults(self, &blocking);
}

static void options_refuse(struct test_rank *self, coll_experts_options options, coll_status status,
                           const char *text)
{
    coll_experts *experts;
    CHECK_FAILS(coll_experts_create(self->comm, &options, &experts), status, text);
    CHECK(!experts);
}

#define CHECK_REFUSED(change, text)                                                                \
    do {                                                                                           \
        coll_dispatch_args args = layer.dispatch;                                                  \
        args.change;                                                                               \
        CHECK_FAILS(coll_dispatch(layer.experts, &args, NULL), COLL_ERR_INVALID, text);            \
    } while (0)

static void test_refusals(struct test_rank *self)
{
    options_refuse(self, (coll_experts_options){0}, COLL_ERR_INVALID, "expert_count is 0");
    options_refuse(self, (coll_experts_options){0, 0, 0, 3, 1, 1, 1, 0}, COLL_ERR_INVALID,
                   "no multiple");
    options_refuse(self, (coll_experts_options){0, 0, 0, 2, 33, 1, 1, 0}, COLL_ERR_LIMIT,
                   "top_k is 33");
    coll_group_start();
    options_refuse(self, (coll_experts_options){0, 0, 0, 2, 1, 1, 1, 0}, COLL_ERR_INVALID, "group");
    CHECK_OK(coll_group_end());
    struct layer layer = layer_small(self, &memory_heap);
    layer.full = true;
    layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, 1);
    CHECK_REFUSED(dtype = COLL_INT16, "dtype must be");
    CHECK_REFUSED(id_dtype = COLL_FLOAT32, "id_dtype");
    CHECK_REFUSED(scale_count = 21, "room for 20");
    CHECK_REFUSED(ids = NULL, "ids is NULL");
    CHECK_REFUSED(tokens = args.rows, "tokens and rows overlap");
    CHECK_REFUSED(handle = (char *)args.handle + 8, "multiple of 16");
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    layer_check_dispatch(&layer);
    /* A call that only one rank has had refused cannot pair with the other's. */
    rank_meet(self);
    if (self->rank)
        CHECK_REFUSED(flags = 4, "unknown");
    CHECK_FAILS(coll_dispatch(layer.experts, &layer.dispatch, NULL), COLL_ERR_MISMATCH, "refused");
    layer.owns_experts = false; /* Leaving destroys it. */
    layer_close(&layer);
}

/* Rank 1 dies, and the last process takes its place. */
static void test_repair(struct test_rank *self)
{
    struct test_rank part = rank_join_first(self, self->size - 1, NULL);
    struct layer layer = layer_small(&part, &memory_heap);
    if (part.comm) {
        layer_open(&layer);
        layer_load(&layer, ROUTING_EVEN, 1);
        CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    }
    rank_meet(self);
    if (self->rank == 1)
        rank_die(self);
    if (part.comm)
        CHECK_FAILS(coll_combine(layer.experts, &layer.combine, NULL), COLL_ERR_PEER_LOST,
                    "rank 1");
    rank_repair(self, &part, NULL, (coll_shrink_options){0});
    if (layer.experts) {
        CHECK_OK(coll_experts_repair(layer.experts));
    } else {
        layer = layer_small(&part, &memory_heap);
        layer_open(&layer);
    }
    layer_load(&layer, ROUTING_EVEN, 2);
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    CHECK_OK(coll_combine(layer.experts, &layer.combine, NULL));
    layer_check_dispatch(&layer);
    layer_check_combine(&layer);
    layer_close(&layer);
    rank_leave(&part);
}

static void test_daemon_restart(struct test_rank *self)
{
    struct layer layer = layer_small(self, &memory_heap);
    layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, 1);
    layer.dispatch.flags = COLL_SEND_ONLY;
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    rank_meet(self);
    if (self->rank == 0)
        rank_restart_daemon(self);
    rank_meet(self);
    CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    CHECK(coll_experts_receive(layer.experts, layer.dispatch.handle, NULL) != COLL_OK);
    layer_check_poisoned(&layer, LAYER_ROWS);
    CHECK_OK(coll_experts_repair(layer.experts));
    layer_load(&layer, ROUTING_SKEWED, 2);
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    CHECK_OK(coll_experts_receive(layer.experts, layer.dispatch.handle, NULL));
    layer_check_dispatch(&layer);
    layer_close(&layer);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        {"results", test_results, "a aaaa aAa abab abcaab", 0},
        {"overlap", test_overlap, "aaa AA aabb", 0},
        {"transfer-in-between", test_transfer_in_between, "abb", 0},
        {"traffic", test_traffic, "aabb", 0},
        {"narrow-partials", test_narrow_partials, "aabb", TEST_UNJOINED},
        {"faults", test_faults, "aaa abb", 0},
        {"refusals", test_refusals, "aa", 0},
        {"repair", test_repair, "aaaa aabb", TEST_UNJOINED},
        {"daemon-restart", test_daemon_restart, "aa", 0},
        {0},
    };
    return tests_main(tests, argc, argv);
}
