/* The shm segment: the ranks of one communicator make any requests, and write over any word of it.
 */
#include "tests/fuzz/rig.h"

#define MOST_MEMBERS 3
#define MOST_STEPS 8

struct job {
    struct raw_rank raw; /* the last rank, whose client holds the others too */
    uint32_t size;
};

static void job_join(struct job *job)
{
    struct raw_rank *raw = &job->raw;
    struct error err;
    CLEANUP(rpc_reply_clear) struct rpc_reply region = RPC_REPLY_INIT;
    *raw = (struct raw_rank){.joined = RPC_REPLY_INIT};
    raw_rpc(&raw->rpc, rig_daemon());
    /* Large enough for rings. */
    CHECK(!rpc_call(&raw->rpc, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, 4 * MIB)),
                    RPC_TIMEOUT, COLLD__REPLY__BODY_REGION, &region, &err));
    for (uint32_t rank = 0; rank < job->size; rank++) {
        Colld__Join join = raw_join_message("job", rank, job->size);
        Colld__Rpc *ask = RPC(JOIN, join, &join);
        ask->id = 0;
        CHECK(rank + 1 < job->size ? !rpc_send(&raw->rpc, ask, &err)
                                   : !rpc_call(&raw->rpc, ask, RPC_TIMEOUT,
                                               COLLD__REPLY__BODY_JOINED, &raw->joined, &err));
    }
    raw->region = region.reply->region->id;
    raw->handle = raw->joined.reply->joined->handle;
    CHECK(!shm_map(&raw->shm, raw->joined.fds[0], job->size, job->size, &err));
}

#define FIELD(path) {offsetof(struct request, path), sizeof((struct request *)0)->path}
#define FIELDS(side)                                                                               \
    FIELD(buffers[side].region), FIELD(buffers[side].offset), FIELD(buffers[side].slot_bytes),     \
        FIELD(buffers[side].count)

/* Only a few fields, or hardly any request would pass the first check. */
static void request_vary(struct request *request, struct input *input)
{
    static const struct {
        size_t offset, size;
    } fields[] = {FIELD(signature.collective),
                  FIELD(signature.dtype),
                  FIELD(signature.op),
                  FIELD(signature.count),
                  FIELD(signature.root),
                  FIELD(op_queue),
                  FIELD(flags),
                  FIELD(id),
                  FIELD(sync_point),
                  FIELD(ticket),
                  FIELD(timeout_ms),
                  FIELDS(SIDE_INPUT),
                  FIELDS(SIDE_OUTPUT)};
    for (int left = input_byte(input) % 5; left; left--) {
        size_t field = input_byte(input) % ARRAY_SIZE(fields);
        uint64_t value = input_number(input, input_byte(input) % 16);
        memcpy((char *)request + fields[field].offset, &value, fields[field].size);
    }
}

/* Arrays of counts need the socket. The daemon numbers one client's memberships in a row. */
static void request_send(struct job *job, uint32_t member, const struct request *request,
                         struct input *input)
{
    struct extent extents[SIDE_COUNT][MOST_MEMBERS];
    struct shape shapes[SIDE_COUNT] = {{0}};
    for (int side = 0; side < SIDE_COUNT; side++) {
        shapes[side] = (struct shape){input_byte(input) % 2 ? job->size : 0, 0, extents[side]};
        for (uint32_t block = 0; block < shapes[side].blocks; block++) {
            extents[side][block].offset = input_number(input, (uint64_t)100 * block);
            extents[side][block].count = input_number(input, 100);
        }
    }
    struct request_message message;
    request_encode(&message, request, shapes);
    message.submit.handle = job->raw.handle - (job->size - 1 - member);
    CHECK(!rpc_call(&job->raw.rpc, RPC(SUBMIT, submit, &message.submit), RPC_TIMEOUT,
                    COLLD__REPLY__BODY__NOT_SET, NULL, &(struct error){0}));
}

/* All members start from one request, or they would seldom agree. */
static void job_call(struct job *job, struct input *input)
{
    struct request common = raw_rank_request(&job->raw);
    common.buffers[SIDE_OUTPUT].offset = 4 * MIB - 400; /* up against the guard */
    common.id = 1;
    request_vary(&common, input);
    for (uint32_t member = 0; member < job->size; member++) {
        struct request request = common;
        struct rank_block *rank_block = &job->raw.shm.rank_blocks[member];
        uint8_t choice = input_byte(input);
        if (choice & 1)
            request_vary(&request, input);
        if (choice & 2) {
            request_send(job, member, &request, input);
        } else {
            rank_block->queue[atomic_load(&rank_block->submitted) % SHM_QUEUE] = request;
            atomic_fetch_add(&rank_block->submitted, 1);
        }
        struct sync_point *sync_point =
            shm_sync_point(&job->raw.shm, member, request.sync_point % SHM_SYNC_POINTS);
        atomic_store(&sync_point->filled, (uint32_t)input_number(input, 8));
        atomic_store(&sync_point->arrived, (uint32_t)input_number(input, request.id));
    }
}

/* The input may have spoilt whatever would show that the engine is through, so just give it time.
 */
static void job_settle(struct job *job)
{
    raw_rank_wake_daemon(&job->raw);
    CHECK(rig_await(&job->raw.rpc));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size};
    struct job job = {.size = 1 + input_byte(&input) % MOST_MEMBERS};
    job_join(&job);
    for (int step = 0; step < MOST_STEPS && input.size && !shm_halted(&job.raw.shm); step++) {
        if (input_byte(&input) % 4 == 3)
            rig_scribble(&job.raw.shm, &input);
        else
            job_call(&job, &input);
        job_settle(&job);
    }
    rig_finish(job.raw.rpc.socket, &(struct input){bytes, 0});
    raw_rank_close(&job.raw);
    return 0;
}
