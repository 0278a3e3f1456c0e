/* A process of the job under test: it makes random calls, checks them, and recovers from errors. */
#include "base/text.h"
#include "tests/chaos/pool.h"
#include "tests/chaos/shared.h"
#include "tests/support/sweep.h"

#define MOST_SHRINKS 8
/* A rank whose buffer a stopped peer holds comes to the shrink this much later. */
#define REVOCATION_MS 1000
#define LONGEST_REPAIR_MS 3000
#define SPARE_WAIT_MS 500
#define BUSY_BYTES (4 * MIB)
#define BUSY_REPEATS 6
/* For guards and gaps. */
#define SLACK_BYTES (64 * KIB)

static const struct palette palette = {MEMORIES(&memory_heap, &memory_reused),
                                       MODES(&mode_blocking, &mode_request, &mode_request_polled)};
static const struct palette busy_palette = {MEMORIES(&memory_reused),
                                            MODES(&mode_blocking, &mode_request)};

struct rank_state {
    struct shared_state *shared;
    struct rank_process *process;
    struct test_rank self;
    int32_t epoch;
};

static coll_call call_timed(const struct rank_state *state)
{
    return (coll_call){.size = sizeof(coll_call), .timeout_ms = state->shared->timeout_ms};
}

static coll_status rank_note(struct rank_state *state, const char *what, coll_status status)
{
    struct rank_process *process = state->process;
    if (!status)
        return COLL_OK;
    atomic_compare_exchange_strong(&process->learnt, &(uint64_t){0}, clock_now());
    text_append(process->error_log, sizeof process->error_log, "\n      %s: %s", what,
                coll_last_error());
    CHECK_THAT(status == COLL_ERR_PEER_LOST || status == COLL_ERR_TIMEOUT ||
                   status == COLL_ERR_DAEMON || status == COLL_ERR_NETWORK ||
                   status == COLL_ERR_NO_QUORUM ||
                   (status == COLL_ERR_ABORTED && strstr(coll_last_error(), "began a repair")),
               "%s gave %s: %s", what, coll_status_name(status), coll_last_error());
    return status;
}

/* If the barrier passes anywhere, all ranks know the epoch, and no later one can be the same. */
static coll_status rank_claim_epoch(struct rank_state *state, unsigned comm_processes)
{
    struct shared_state *shared = state->shared;
    coll_call call = call_timed(state);
    int32_t own[] = {state->epoch, (int32_t)shared->epoch}, last[2];
    coll_status status =
        coll_allreduce(state->self.comm, own, last, 2, COLL_INT32, COLL_MAX, &call);
    if (!status) /* Spares know none, and the last rank that did may have died before it told them.
                  */
        state->epoch = 1 + (last[0] ? last[0] : last[1]);
    if (status || (status = coll_barrier(state->self.comm, &call)))
        return status;
    unsigned other = 0, epoch = (unsigned)state->epoch;
    CHECK(epoch < MAX_EPOCHS);
    atomic_compare_exchange_strong(&shared->epoch_processes[epoch], &other, comm_processes);
    CHECK_THAT(!other || other == comm_processes, "processes %#x and %#x went on apart", other,
               comm_processes);
    for (unsigned seen = 0; seen < epoch;)
        if (atomic_compare_exchange_strong(&shared->epoch, &seen, epoch))
            break;
    return COLL_OK;
}

/* Finds out who is in the communicator, and agrees on what to call next. */
static coll_status rank_introduce(struct rank_state *state)
{
    struct test_rank *self = &state->self;
    int32_t own = (int32_t)(state->process - state->shared->processes), all[MAX_JOB_SIZE];
    coll_call call = call_timed(state);
    coll_status status = coll_allgather(self->comm, &own, all, 1, COLL_INT32, &call);
    if (status)
        return status;
    self->rank = coll_comm_rank(self->comm);
    self->size = coll_comm_size(self->comm);
    CHECK(all[self->rank] == own);
    unsigned comm_processes = 0;
    for (int rank = 0; rank < self->size; rank++) {
        CHECK_THAT(!rank || all[rank - 1] < all[rank] || state->shared->repairs,
                   "the ranks lost their order");
        self->nodes[rank] = state->shared->processes[all[rank]].node;
        comm_processes |= 1U << all[rank];
    }
    self->common = hash_mix(state->shared->seed, comm_processes);
    state->process->comm_processes = comm_processes;
    return rank_claim_epoch(state, comm_processes);
}

static struct recipe rank_choose(struct rank_state *state)
{
    struct test_rank *self = &state->self;
    if (!state->shared->busy)
        return recipe_any(self, &palette, state->shared->most_bytes);
    static const enum operation chosen[] = {ALLREDUCE, ALLREDUCE, BROADCAST,
                                            ALLGATHER, ALLTOALL,  SHIFT};
    struct recipe recipe = {chosen[random_below(&self->common, ARRAY_SIZE(chosen))], COLL_INT32,
                            .root = 1 % self->size};
    recipe.count = BUSY_BYTES / sizeof(int32_t) /
                   (operations[recipe.operation].per_rank[RECV] ? MAX_JOB_SIZE : 1);
    recipe_vary(&recipe, self, &busy_palette);
    recipe.in_place = false;
    return recipe;
}

static coll_status rank_step(struct rank_state *state, int32_t *finish)
{
    struct trial trial;
    struct recipe recipe = rank_choose(state);
    coll_status status = COLL_OK;
    trial_prepare(&trial, &state->self, &recipe);
    trial.timeout_ms = state->shared->timeout_ms;
    for (int left = state->shared->busy ? BUSY_REPEATS : 1; left && !status; left--) {
        status = trial_start(&trial);
        status = status ? status : trial_wait(&trial);
        /* A success may rest on what a rank that has failed wrote to its input since. */
        if (!status && (left == 1 || coll_comm_error(state->self.comm)))
            trial_check(&trial);
    }
    state->process->steps += !status;
    trial_release(&trial);
    *finish = state->shared->finish;
    coll_call call = call_timed(state);
    return status
               ? status
               : coll_allreduce(state->self.comm, finish, finish, 1, COLL_INT32, COLL_MAX, &call);
}

static coll_status rank_work(struct rank_state *state)
{
    coll_status status = rank_introduce(state);
    for (int32_t finish = false; !status && !finish;)
        status = rank_step(state, &finish);
    state->process->errors += status != COLL_OK;
    return rank_note(state, "a call", status);
}

static bool rank_shrink(struct rank_state *state)
{
    for (int attempt = 0; attempt < MOST_SHRINKS; attempt++) {
        coll_comm *survivors;
        coll_shrink_options options = {.size = sizeof options,
                                       .timeout_ms = state->shared->timeout_ms + REVOCATION_MS};
        check_case("shrinking");
        coll_status status =
            rank_note(state, "shrink", coll_comm_shrink(state->self.comm, &options, &survivors));
        if (status == COLL_ERR_NO_QUORUM || status == COLL_ERR_DAEMON)
            return false;
        if (status)
            continue;
        atomic_compare_exchange_strong(&state->process->shrunk, &(uint64_t){0}, clock_now());
        coll_comm_leave(state->self.comm);
        state->self.comm = survivors;
        return true;
    }
    FAIL("shrink never came to a decision");
}

static bool rank_is_replaced(const struct rank_state *state)
{
    const struct shared_state *shared = state->shared;
    unsigned epoch = shared->epoch;
    return state->epoch && epoch > (unsigned)state->epoch &&
           !(shared->epoch_processes[epoch] & 1U << (state->process - shared->processes));
}

/* It goes on trying for a while after it has been replaced, which must harm nobody. */
static bool rank_repair_job(struct rank_state *state)
{
    const struct shared_state *shared = state->shared;
    coll_comm *comm = state->self.comm;
    int rank = coll_comm_rank(comm);
    for (int outvoted = 0; outvoted < 2;) {
        coll_shrink_options options = {
            .size = sizeof options,
            .timeout_ms = min_u64(shared->timeout_ms + REVOCATION_MS, LONGEST_REPAIR_MS)};
        check_case("repairing");
        coll_status status = coll_comm_repair(comm, shared->name, &options);
        if (!rank_note(state, "repair", status)) {
            atomic_compare_exchange_strong(&state->process->shrunk, &(uint64_t){0}, clock_now());
            CHECK(coll_comm_rank(comm) == rank && coll_comm_size(comm) == shared->size);
            return true;
        }
        outvoted += strstr(coll_last_error(), "may have gone on") != NULL;
        outvoted += rank_is_replaced(state);
    }
    return false;
}

static coll_status rank_connect_job(struct rank_state *state)
{
    const struct shared_state *shared = state->shared;
    coll_status status =
        coll_connect(shared->daemons[state->process->node].socket, &state->self.client);
    if (!status)
        pool_open(state->self.client,
                  max_u64(BUSY_BYTES, MAX_JOB_SIZE * shared->most_bytes) + SLACK_BYTES);
    return status;
}

/* Its waits are short, so that they also end at any moment of a repair. */
static bool rank_await_place(struct rank_state *state)
{
    struct test_rank *self = &state->self;
    coll_comm_options options = {.size = sizeof options, .join_timeout_ms = SPARE_WAIT_MS};
    check_case("waiting as a spare");
    rank_leave(self);
    state->epoch = 0;
    state->process->spare = true;
    while (!self->comm && !state->shared->dismiss) {
        coll_status status = self->client ? coll_comm_join_spare(self->client, state->shared->name,
                                                                 &options, &self->comm)
                                          : rank_connect_job(state);
        if (status && status != COLL_ERR_TIMEOUT && self->client)
            rank_note(state, "spare", status);
        if (status == COLL_ERR_DAEMON) {
            pool_close();
            coll_disconnect(self->client);
            self->client = NULL;
        }
        usleep(status && status != COLL_ERR_TIMEOUT ? 10000 : 0);
    }
    state->process->spare = false;
    return self->comm;
}

static bool rank_join_job(struct rank_state *state, int index)
{
    const struct shared_state *shared = state->shared;
    struct test_rank *self = &state->self;
    coll_comm_options options = {.size = sizeof options,
                                 .join_timeout_ms = shared->join_timeout_ms};
    check_case("joining");
    return !rank_note(state, "connect", rank_connect_job(state)) && index < shared->size &&
           !rank_note(state, "join",
                      coll_comm_join(self->client, shared->name, index, shared->size, &options,
                                     &self->comm));
}

static void rank_take_part(struct rank_state *state, int index)
{
    bool repairs = state->shared->repairs, has_place = rank_join_job(state, index);
    while (has_place || (repairs && rank_await_place(state))) {
        if (!rank_work(state)) {
            state->process->finished = true;
            return;
        }
        has_place = repairs ? rank_repair_job(state) : rank_shrink(state);
    }
}

void rank_process_run(struct shared_state *shared, int index)
{
    struct rank_state state = {
        shared, &shared->processes[index], {.own = hash_mix(shared->seed, ~(uint64_t)index)}, 0};
    check_bind(index, state.process->case_text);
    setenv("COLL_LANE", state.process->daemon_lane ? "daemon" : "auto", 1);
    if (shared->impatient)
        setenv("COLL_DAEMON_TIMEOUT_MS", "300", 1);
    int fds = process_count_fds(getpid(), "");
    rank_take_part(&state, index);
    check_case("watching its buffers");
    rank_leave(&state.self);
    for (state.process->idle = true; !shared->dismiss;)
        usleep(1000);
    pool_close();
    check_case("disconnecting");
    coll_disconnect(state.self.client);
    CHECK_THAT(process_count_fds(getpid(), "") == fds, "the library kept a descriptor");
    CHECK_THAT(!process_count_mappings(getpid(), "memfd:"), "the library kept a mapping");
    exit(EXIT_SUCCESS);
}
