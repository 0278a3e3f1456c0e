#include "base/text.h"
#include "tests/chaos/stage.h"
#include "tests/support/sweep.h"

#define MOST_SHRINKS 8

/* The daemon may be gone, and then the call that follows says so. */
static void shared_allocate(struct buffer *buffer)
{
    if (!coll_mem_alloc(buffer->client, buffer->bytes, COLL_HOST, (void **)&buffer->base))
        return;
    buffer->memory = &memory_heap;
    memory_heap.allocate(buffer);
}

static void shared_release(struct buffer *buffer)
{
    coll_mem_free(buffer->client, buffer->base);
}

static const struct memory memory_shared_if_possible = {"coll_mem_alloc", shared_allocate,
                                                        shared_release, NULL, false};
static const struct palette palette = {MEMORIES(&memory_heap, &memory_shared_if_possible),
                                       WAYS(&way_blocking, &way_request, &way_request_polled)};

struct part {
    struct stage *stage;
    struct player *self;
    struct team team;
};

static coll_call call_timed(const struct part *part)
{
    return (coll_call){.size = sizeof(coll_call), .timeout_ms = part->stage->timeout_ms};
}

static coll_status part_note(struct part *part, const char *what, coll_status status)
{
    struct player *self = part->self;
    if (!status)
        return COLL_OK;
    atomic_compare_exchange_strong(&self->learnt, &(uint64_t){0}, clock_now());
    text_append(self->story, sizeof self->story, "\n      %s: %s", what, coll_last_error());
    CHECK_THAT(status == COLL_ERR_PEER_LOST || status == COLL_ERR_TIMEOUT ||
                   status == COLL_ERR_DAEMON || status == COLL_ERR_NETWORK ||
                   status == COLL_ERR_NO_QUORUM,
               "%s gave %s: %s", what, coll_status_name(status), coll_last_error());
    return status;
}

/* Finds out who is in the communicator, and agrees on what to call next. */
static coll_status part_introduce(struct part *part)
{
    struct team *team = &part->team;
    int32_t own = (int32_t)(part->self - part->stage->players), all[MAX_PLAYERS];
    coll_call call = call_timed(part);
    coll_status status = coll_allgather(team->comm, &own, all, 1, COLL_INT32, &call);
    if (status)
        return status;
    team->rank = coll_comm_rank(team->comm);
    team->size = coll_comm_size(team->comm);
    CHECK(all[team->rank] == own);
    unsigned company = 0;
    for (int rank = 0; rank < team->size; rank++) {
        CHECK_THAT(!rank || all[rank - 1] < all[rank], "the ranks lost their order");
        team->nodes[rank] = part->stage->players[all[rank]].node;
        company |= 1U << all[rank];
    }
    team->common = hash_mix(part->stage->seed, company);
    part->self->company = company;
    return COLL_OK;
}

static coll_status part_step(struct part *part, int32_t *finish)
{
    struct trial trial;
    struct recipe recipe = recipe_any(&part->team, &palette, part->stage->most_bytes);
    trial_prepare(&trial, &part->team, &recipe);
    trial.timeout_ms = part->stage->timeout_ms;
    coll_status status = trial_start(&trial);
    status = status ? status : trial_wait(&trial);
    if (!status) {
        trial_check(&trial);
        part->self->steps++;
    }
    trial_release(&trial);
    *finish = part->stage->finish;
    coll_call call = call_timed(part);
    return status ? status
                  : coll_allreduce(part->team.comm, finish, finish, 1, COLL_INT32, COLL_MAX, &call);
}

static coll_status part_work(struct part *part)
{
    coll_status status = part_introduce(part);
    for (int32_t finish = false; !status && !finish;)
        status = part_step(part, &finish);
    part->self->errors += status != COLL_OK;
    return part_note(part, "a call", status);
}

static bool part_shrink(struct part *part)
{
    for (int attempt = 0; attempt < MOST_SHRINKS; attempt++) {
        coll_comm *survivors;
        coll_shrink_options options = {.size = sizeof options,
                                       .timeout_ms = part->stage->timeout_ms};
        check_case("shrinking");
        coll_status status =
            part_note(part, "shrink", coll_comm_shrink(part->team.comm, &options, &survivors));
        if (status == COLL_ERR_NO_QUORUM || status == COLL_ERR_DAEMON)
            return false;
        if (status)
            continue;
        atomic_compare_exchange_strong(&part->self->shrunk, &(uint64_t){0}, clock_now());
        coll_comm_leave(part->team.comm);
        part->team.comm = survivors;
        return true;
    }
    FAIL("shrink never came to a decision");
}

static void part_play(struct part *part, int index)
{
    const struct stage *stage = part->stage;
    struct team *team = &part->team;
    coll_comm_options options = {.size = sizeof options, .join_timeout_ms = stage->join_timeout_ms};
    check_case("joining");
    if (part_note(part, "connect",
                  coll_connect(stage->daemons[part->self->node].socket, &team->client)) ||
        part_note(
            part, "join",
            coll_comm_join(team->client, stage->name, index, stage->size, &options, &team->comm)))
        return;
    while (part_work(part))
        if (!part_shrink(part))
            return;
    part->self->finished = true;
}

void player_run(struct stage *stage, int index)
{
    struct part part = {
        stage, &stage->players[index], {.own = hash_mix(stage->seed, ~(uint64_t)index)}};
    check_bind(index, part.self->case_text);
    setenv("COLL_LANE", part.self->daemon_lane ? "daemon" : "auto", 1);
    int fds = process_count_fds(getpid(), "");
    part_play(&part, index);
    check_case("disconnecting");
    coll_disconnect(part.team.client);
    CHECK_THAT(process_count_fds(getpid(), "") == fds, "the library kept a descriptor");
    CHECK_THAT(!process_count_mappings(getpid(), "memfd:"), "the library kept a mapping");
    exit(EXIT_SUCCESS);
}
