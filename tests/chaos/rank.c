#include "base/text.h"
#include "tests/chaos/pool.h"
#include "tests/chaos/shared.h"
#include "tests/support/sweep.h"

#define MOST_SHRINKS 8
/* A rank whose buffer a stopped peer holds comes to the shrink this much later. */
#define REVOCATION_MS 1000
#define BUSY_BYTES (4 * MIB)
#define BUSY_REPEATS 6
/* For guards and gaps. */
#define SLACK_BYTES (64 * KIB)

static const struct palette palette = {MEMORIES(&memory_heap, &memory_reused),
                                       MODES(&mode_blocking, &mode_request, &mode_request_polled)};
static const struct palette busy_palette = {MEMORIES(&memory_reused),
                                            MODES(&mode_blocking, &mode_request)};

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

static struct recipe part_choose(struct part *part)
{
    struct team *team = &part->team;
    if (!part->stage->busy)
        return recipe_any(team, &palette, part->stage->most_bytes);
    static const enum operation chosen[] = {ALLREDUCE, ALLREDUCE, BROADCAST,
                                            ALLGATHER, ALLTOALL,  SHIFT};
    struct recipe recipe = {chosen[random_below(&team->common, ARRAY_SIZE(chosen))], COLL_INT32,
                            .root = 1 % team->size};
    recipe.count = BUSY_BYTES / sizeof(int32_t) /
                   (operations[recipe.operation].per_rank[RECV] ? MAX_PLAYERS : 1);
    recipe_vary(&recipe, team, &busy_palette);
    recipe.in_place = false;
    return recipe;
}

static coll_status part_step(struct part *part, int32_t *finish)
{
    struct trial trial;
    struct recipe recipe = part_choose(part);
    coll_status status = COLL_OK;
    trial_prepare(&trial, &part->team, &recipe);
    trial.timeout_ms = part->stage->timeout_ms;
    for (int left = part->stage->busy ? BUSY_REPEATS : 1; left && !status; left--) {
        status = trial_start(&trial);
        status = status ? status : trial_wait(&trial);
        /* A success may rest on what a rank that has failed wrote to its input since. */
        if (!status && (left == 1 || coll_comm_error(part->team.comm)))
            trial_check(&trial);
    }
    part->self->steps += !status;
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
                                       .timeout_ms = part->stage->timeout_ms + REVOCATION_MS};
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
                  coll_connect(stage->daemons[part->self->node].socket, &team->client)))
        return;
    pool_open(team->client, max_u64(BUSY_BYTES, MAX_PLAYERS * stage->most_bytes) + SLACK_BYTES);
    if (part_note(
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
    if (stage->impatient)
        setenv("COLL_DAEMON_TIMEOUT_MS", "300", 1);
    int fds = process_count_fds(getpid(), "");
    part_play(&part, index);
    check_case("watching its buffers");
    team_leave(&part.team);
    for (part.self->idle = true; !stage->dismiss;)
        usleep(1000);
    pool_check();
    check_case("disconnecting");
    coll_disconnect(part.team.client);
    CHECK_THAT(process_count_fds(getpid(), "") == fds, "the library kept a descriptor");
    CHECK_THAT(!process_count_mappings(getpid(), "memfd:"), "the library kept a mapping");
    exit(EXIT_SUCCESS);
}
