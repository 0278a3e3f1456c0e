#include "tests/support/recipe.h"

const struct operation_traits operations[OPERATION_COUNT] = {
    [ALLREDUCE] = {"allreduce", true, {0, 0}, {0, 0}, {0, 0}, true},
    [REDUCE] = {"reduce", true, {0, 1}, {0, 0}, {0, 0}, true},
    [REDUCE_SCATTER] = {"reduce_scatter", true, {0, 0}, {1, 0}, {0, 0}, true},
    [REDUCE_SCATTERV] = {"reduce_scatterv", true, {0, 0}, {1, 0}, {0, 1}, true},
    [BROADCAST] = {"broadcast", false, {1, 0}, {0, 0}, {0, 0}, true},
    [ALLGATHER] = {"allgather", false, {0, 0}, {0, 1}, {0, 0}, true},
    [ALLGATHERV] = {"allgatherv", false, {0, 0}, {0, 1}, {1, 0}, true},
    [GATHER] = {"gather", false, {0, 1}, {0, 1}, {0, 0}, true},
    [GATHERV] = {"gatherv", false, {0, 1}, {0, 1}, {1, 0}, true},
    [SCATTER] = {"scatter", false, {1, 0}, {1, 0}, {0, 0}, true},
    [SCATTERV] = {"scatterv", false, {1, 0}, {1, 0}, {0, 1}, true},
    [ALLTOALL] = {"alltoall", false, {0, 0}, {1, 1}, {0, 0}, true},
    [ALLTOALLV] = {"alltoallv", false, {0, 0}, {1, 1}, {1, 1}, false},
    [SHIFT] = {"send and recv", false, {0, 0}, {0, 0}, {0, 0}, false},
    [BARRIER] = {"barrier", false, {0, 0}, {0, 0}, {0, 0}, false},
};

/* Where counts vary, some are zero, some are the most, and the rest lie between. */
static size_t pair_count(const struct recipe *recipe, int sender, int receiver)
{
    const bool *varies = operations[recipe->operation].varies;
    if (recipe->operation == ALLTOALLV && (recipe->silent >> sender & 1))
        return 0;
    if (!varies[SEND] && !varies[RECV])
        return recipe->count;
    uint64_t state = hash_mix(recipe->seed, varies[SEND] ? (uint64_t)sender : 0);
    state = hash_mix(state, varies[RECV] ? (uint64_t)receiver : 0);
    uint64_t choice = random_below(&state, 5);
    if (choice == 0)
        return 0;
    return choice < 3 ? recipe->count : random_below(&state, recipe->count + 1);
}

static bool blocks_are_scattered(const struct recipe *recipe, enum role role)
{
    const struct operation_traits *traits = &operations[recipe->operation];
    return recipe->scattered && traits->per_rank[role] &&
           (traits->varies[SEND] || traits->varies[RECV]);
}

void recipe_blocks(const struct recipe *recipe, const struct test_rank *self, enum role role,
                   struct blocks *blocks)
{
    const struct operation_traits *traits = &operations[recipe->operation];
    *blocks = (struct blocks){0};
    if (recipe->operation == BARRIER || (traits->root_only[role] && self->rank != recipe->root))
        return;
    bool scattered = blocks_are_scattered(recipe, role);
    blocks->count = traits->per_rank[role] ? self->size : 1;
    for (int i = 0; i < blocks->count; i++) {
        int other = scattered ? blocks->count - 1 - i : i;
        blocks->counts[other] = role == SEND ? pair_count(recipe, self->rank, other)
                                             : pair_count(recipe, other, self->rank);
        blocks->offsets[other] = blocks->span + (scattered ? (size_t)other % 3 * 5 : 0);
        blocks->span = blocks->offsets[other] + blocks->counts[other];
    }
}

int recipe_sender(const struct recipe *recipe, const struct test_rank *self, int block)
{
    if (recipe->operation == SHIFT)
        return (self->rank + self->size - recipe->root) % self->size;
    return operations[recipe->operation].per_rank[RECV] ? block : recipe->root;
}

static coll_status call_shift(const struct recipe *r, const struct test_rank *self,
                              const void *send, void *recv,
                              const coll_call *const calls[ROLE_COUNT])
{
    int next = (self->rank + r->root) % self->size;
    CHECK_OK(coll_group_start());
    coll_status status = coll_send(self->comm, send, r->count, r->dtype, next, calls[SEND]);
    if (!status)
        status =
            coll_recv(self->comm, recv, r->count, r->dtype, recipe_sender(r, self, 0), calls[RECV]);
    coll_status ended = coll_group_end();
    return status ? status : ended;
}

/* The arrays die on return, even in a group: the library must have read them by then. */
static coll_status call_varying(const struct recipe *r, const struct test_rank *self,
                                const void *send, void *recv, const coll_call *call)
{
    struct blocks blocks[ROLE_COUNT];
    const size_t *counts[ROLE_COUNT];
    const size_t *offsets[ROLE_COUNT];
    for (enum role role = SEND; role < ROLE_COUNT; role++) {
        recipe_blocks(r, self, role, &blocks[role]);
        counts[role] = blocks[role].count ? blocks[role].counts : NULL;
        offsets[role] = counts[role] && blocks_are_scattered(r, role) ? blocks[role].offsets : NULL;
    }
    coll_comm *comm = self->comm;
    switch (r->operation) {
    case REDUCE_SCATTERV:
        return coll_reduce_scatterv(comm, send, recv, counts[SEND], offsets[SEND], r->dtype, r->op,
                                    call);
    case ALLGATHERV:
        return coll_allgatherv(comm, send, recv, counts[RECV], offsets[RECV], r->dtype, call);
    case GATHERV:
        return coll_gatherv(comm, send, blocks[SEND].counts[0], recv, counts[RECV], offsets[RECV],
                            r->dtype, r->root, call);
    case SCATTERV:
        return coll_scatterv(comm, send, counts[SEND], offsets[SEND], recv, blocks[RECV].counts[0],
                             r->dtype, r->root, call);
    default:
        return coll_alltoallv(comm, send, counts[SEND], offsets[SEND], recv, counts[RECV],
                              offsets[RECV], r->dtype, call);
    }
}

coll_status recipe_call(const struct recipe *recipe, const struct test_rank *self, const void *send,
                        void *recv, const coll_call *const calls[ROLE_COUNT])
{
    coll_comm *comm = self->comm;
    size_t count = recipe->count;
    coll_dtype dtype = recipe->dtype;
    switch (recipe->operation) {
    case ALLREDUCE:
        return coll_allreduce(comm, send, recv, count, dtype, recipe->op, calls[0]);
    case REDUCE:
        return coll_reduce(comm, send, recv, count, dtype, recipe->op, recipe->root, calls[0]);
    case REDUCE_SCATTER:
        return coll_reduce_scatter(comm, send, recv, count, dtype, recipe->op, calls[0]);
    case BROADCAST:
        return coll_broadcast(comm, send, recv, count, dtype, recipe->root, calls[0]);
    case ALLGATHER:
        return coll_allgather(comm, send, recv, count, dtype, calls[0]);
    case GATHER:
        return coll_gather(comm, send, recv, count, dtype, recipe->root, calls[0]);
    case SCATTER:
        return coll_scatter(comm, send, recv, count, dtype, recipe->root, calls[0]);
    case ALLTOALL:
        return coll_alltoall(comm, send, recv, count, dtype, calls[0]);
    case SHIFT:
        return call_shift(recipe, self, send, recv, calls);
    case BARRIER:
        return coll_barrier(comm, calls[0]);
    default:
        return call_varying(recipe, self, send, recv, calls[0]);
    }
}
