/* A member that sends bad requests, or writes over its shm segment, harms only its own
 * communicator. */
#include "tests/daemon/untrusted/raw_client.h"
#include "tests/support/suite.h"
#include "tests/support/trial.h"

#include <stdio.h>
#include <sys/mman.h>

/* Overwrites one field of a valid request. */
struct damage {
    size_t offset, size;
    uint64_t value;
    const char *word;
};

#define FIELD(path) offsetof(struct request, path), sizeof((struct request *)0)->path

static const struct damage damages[] = {
    {FIELD(buffers[SIDE_INPUT].region), 0, "buffer"},
    {FIELD(buffers[SIDE_OUTPUT].region), UINT64_MAX, "buffer"},
    {FIELD(buffers[SIDE_INPUT].offset), RAW_REGION_BYTES - 399, "allocation"},
    {FIELD(buffers[SIDE_OUTPUT].offset), UINT64_MAX - 7, "allocation"},
    {FIELD(buffers[SIDE_INPUT].slot_bytes), 3, "slots"},
    {FIELD(buffers[SIDE_OUTPUT].slot_bytes), 16 * MIB, "allocation"},
    {FIELD(signature.count), ((uint64_t)1 << 62) + 100, "count"},
    {FIELD(signature.collective), 200, "collective"},
    {FIELD(signature.collective), COLLECTIVE_TRANSFER, "op queue"},
    {FIELD(signature.collective), COLLECTIVE_ALLTOALLV, "counts"},
    {FIELD(signature.dtype), 14, "dtype"},
    {FIELD(signature.op), COLL_BXOR, "bxor"},
    {FIELD(signature.root), 2, "root"},
    {FIELD(op_queue), 5, "op queue"},
    {FIELD(sync_point), SHM_SYNC_POINTS, "sync point"},
    {FIELD(flags), 1 << 20, "flags"},
};

static void request_send(struct raw_rank *raw, const struct request *request)
{
    struct error err;
    struct request_message message;
    request_encode(&message, request, (struct shape[SIDE_COUNT]){{0}});
    message.submit.handle = raw->handle;
    Colld__Rpc *ask = RPC(SUBMIT, submit, &message.submit);
    ask->id = 0;
    CHECK(!rpc_send(&raw->rpc, ask, &err));
}

static void request_queue(struct raw_rank *raw, uint32_t member, const struct request *request)
{
    struct rank_block *rank_block = &raw->shm.rank_blocks[member];
    rank_block->queue[atomic_load(&rank_block->submitted) % SHM_QUEUE] = *request;
    atomic_fetch_add(&rank_block->submitted, 1);
    raw_rank_wake_daemon(raw);
}

/* Rank 1 goes without the library. Returns what rank 0's call of the matching allreduce gives. */
static coll_status pair_run(struct test_rank *self, const struct damage *damage, bool through_shm)
{
    char label[16];
    char name[COMM_NAME_SIZE];
    snprintf(label, sizeof label, "pair%08x", (unsigned)random_next(&self->common));
    coll_status status = COLL_OK;
    if (self->rank == 0) {
        float values[100] = {1};
        CHECK_OK(rank_join(self, label, NULL));
        check_case("a request with a bad %s, on the %s", damage->word,
                   through_shm ? "shm segment" : "socket");
        status = coll_allreduce(self->comm, values, values, 100, COLL_FLOAT32, COLL_SUM, NULL);
        rank_meet(self);
        rank_leave(self);
        return status;
    }
    struct raw_rank raw;
    Colld__Join join = raw_join_message(comm_name_for(name, label), 1, 2);
    raw_rank_join(&raw, rank_daemon(self), &join);
    struct request request = raw_rank_request(&raw);
    memcpy((char *)&request + damage->offset, &damage->value, damage->size);
    if (through_shm)
        request_queue(&raw, 1, &request);
    else
        request_send(&raw, &request);
    rank_meet(self);
    raw_rank_close(&raw);
    return status;
}

static void test_bad_requests(struct test_rank *self)
{
    for (int through_shm = 0; through_shm < 2; through_shm++) {
        CHECK_OK(pair_run(self, &(struct damage){.word = "nothing"}, through_shm));
        for (size_t i = 0; i < ARRAY_SIZE(damages); i++) {
            coll_status status = pair_run(self, &damages[i], through_shm);
            if (self->rank == 0)
                CHECK_FAILS(status, status == COLL_ERR_UNSUPPORTED ? status : COLL_ERR_INVALID,
                            "rank 1", damages[i].word);
        }
    }
}

/* Its receiver expects as much, so only the envelope's size stands against it. */
static void test_overlong_buffered_send(struct test_rank *self)
{
    struct raw_rank raw;
    Colld__Join join = raw_join_message("overlong", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    struct request request = raw_rank_request(&raw);
    request.op_queue = op_queue_with(0, true);
    request.signature = (struct signature){
        .count = EAGER_BYTES + 1, .collective = COLLECTIVE_TRANSFER, .dtype = COLL_UINT8};
    uint64_t seq = queue_head_acquire(shm_queue_head(&raw.shm, 0, request.op_queue), 0);
    envelope_publish(envelope_at(shm_envelopes(&raw.shm, 0, op_queue_with(0, false)), seq), seq,
                     &request.signature, 0, LANE_DIRECT, true);
    request_queue(&raw, 0, &request);
    CHECK_EVENTUALLY(atomic_load(&raw.shm.header->status) == COLL_ERR_INVALID);
    CHECK_THAT(strstr(raw.shm.header->text, "buffered send"), "%s", raw.shm.header->text);
    raw_rank_close(&raw);
}

static void test_deposit_is_no_buffer(struct test_rank *self)
{
    struct raw_rank raw;
    Colld__Join join = raw_join_message("deposit", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    CLEANUP(rpc_reply_clear) struct rpc_reply kept = RPC_REPLY_INIT;
    CHECK(!rpc_call_with_fd(&raw.rpc, RPC(DEPOSIT, deposit, &(Colld__Deposit)COLLD__DEPOSIT__INIT),
                            raw.joined.fds[0], RPC_TIMEOUT, COLLD__REPLY__BODY_REGION, &kept,
                            &(struct error){0}));
    struct request request = raw_rank_request(&raw);
    request.buffers[SIDE_INPUT].region = kept.reply->region->id;
    request_queue(&raw, 0, &request);
    CHECK_EVENTUALLY(atomic_load(&raw.shm.header->status) == COLL_ERR_INVALID);
    CHECK_THAT(strstr(raw.shm.header->text, "buffer"), "%s", raw.shm.header->text);
    raw_rank_close(&raw);
}

static void test_overrun_queue(struct test_rank *self)
{
    struct raw_rank raw;
    Colld__Join join = raw_join_message("overrun", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    atomic_store(&raw.shm.rank_blocks[0].submitted, 1U << 31);
    raw_rank_wake_daemon(&raw);
    CHECK_EVENTUALLY(atomic_load(&raw.shm.header->status) == COLL_ERR_INVALID);
    CHECK(strstr(raw.shm.header->text, "shared memory"));
    raw_rank_close(&raw);
}

static void sync_point_await(struct raw_rank *raw, uint32_t number)
{
    struct sync_point *sync_point = shm_sync_point(&raw->shm, 0, number);
    CHECK_EVENTUALLY(atomic_load(&sync_point->go.value) == GO_DONE || shm_halted(&raw->shm));
    CHECK_THAT(!shm_halted(&raw->shm), "%s", raw->shm.header->text);
    atomic_store(&sync_point->go.value, 0);
}

static void test_queue_wraps(struct test_rank *self)
{
    struct raw_rank raw;
    Colld__Join join = raw_join_message("wraps", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    CLEANUP(rpc_reply_clear) struct rpc_reply region = RPC_REPLY_INIT;
    CHECK(!rpc_call(&raw.rpc,
                    RPC(MAP_PEER, map_peer, MESSAGE(MapPeer, map_peer, raw.handle, 0, raw.region)),
                    RPC_TIMEOUT, COLLD__REPLY__BODY_REGION, &region, &(struct error){0}));
    float *memory =
        mmap(NULL, RAW_REGION_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, region.fds[0], 0);
    CHECK(memory != MAP_FAILED);
    uint32_t first = atomic_load(&raw.shm.rank_blocks[0].submitted);
    for (int round = 0; round < 200; round++) {
        float value = memory[99] = (float)random_below(&self->own, 1000000);
        struct request request = raw_rank_request(&raw);
        request_queue(&raw, 0, &request);
        sync_point_await(&raw, 0);
        CHECK(memory[RAW_REGION_BYTES / 2 / sizeof(float) + 99] == value);
    }
    CHECK(atomic_load(&raw.shm.rank_blocks[0].submitted) < first);
    munmap(memory, RAW_REGION_BYTES);
    raw_rank_close(&raw);
}

/* Calls on streams run by their tickets, however many came before them with later ones. */
static void test_calls_in_reverse(struct test_rank *self)
{
    enum { CALLS = 100000, RUN = 20 };
    struct raw_rank raw;
    Colld__Join join = raw_join_message("reverse", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    struct request request = raw_rank_request(&raw);
    request.flags = REQUEST_ON_STREAM;
    for (request.id = CALLS; request.id; request.id--) {
        request.ticket = request.id - 1;
        request_send(&raw, &request);
    }
    for (uint32_t id = 1; id <= RUN; id++) {
        atomic_store(&shm_sync_point(&raw.shm, 0, 0)->arrived, id);
        sync_point_await(&raw, 0);
    }
    raw_rank_close(&raw);
}

/* Small numbers get further into the daemon than large ones, which the first check stops. */
static void words_scribble(struct test_rank *self, void *start, size_t bytes, unsigned count)
{
    for (; count > 0; count--) {
        uint32_t value = (uint32_t)random_next(&self->own) >> random_below(&self->own, 32);
        value = random_below(&self->own, 2) ? value : value % 16;
        memcpy((uint32_t *)start + random_below(&self->own, bytes / 4), &value, sizeof value);
    }
}

static void shm_scribble(struct test_rank *self, struct raw_rank *raw)
{
    const struct shm *shm = &raw->shm;
    switch (random_below(&self->own, 8)) {
    case 0:
        words_scribble(self, shm->header, shm->bytes, 20000);
        break;
    case 1:
        words_scribble(self, shm->rank_blocks, offsetof(struct rank_block, queue), 100);
        break;
    case 2:
        words_scribble(self, shm->heads, sizeof *shm->heads, 4);
        break;
    case 3:
        words_scribble(self, shm->sync_points, sizeof *shm->sync_points, 4);
        break;
    case 4:
        words_scribble(self, shm->envelopes, 128, 8);
        break;
    default:
        break;
    }
}

/* Each process is the only local member of its victims, so nobody trusts what it writes. */
static void test_scribbler(struct test_rank *self)
{
    for (int round = 0; round < 150; round++) {
        char name[16];
        snprintf(name, sizeof name, "victim%d", round);
        struct raw_rank raw;
        Colld__Join join = raw_join_message(name, (uint32_t)self->rank, (uint32_t)self->size);
        join.coordinator = self->size > 1 ? world->daemons[0].address : "";
        check_case("scribbling on %s", name);
        raw_rank_join(&raw, rank_daemon(self), &join);
        for (uint64_t ticket = 0; ticket < 3; ticket++) {
            struct request request = raw_rank_request(&raw);
            request.ticket = ticket;
            words_scribble(self, &request, sizeof request, (unsigned)random_below(&self->own, 3));
            request_queue(&raw, 0, &request);
            shm_scribble(self, &raw);
        }
        raw_rank_wake_daemon(&raw);
        trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 100});
        CHECK(daemon_communicators(rank_daemon(self)) >= 2);
        raw_rank_close(&raw);
    }
}

static const struct test tests[] = {
    {"bad-requests", test_bad_requests, "aa", TEST_UNJOINED},
    {"overlong-buffered-send", test_overlong_buffered_send, "a", TEST_UNJOINED},
    {"deposit-is-no-buffer", test_deposit_is_no_buffer, "A", 0},
    {"overrun-queue", test_overrun_queue, "a", TEST_UNJOINED},
    {"queue-wraps", test_queue_wraps, "a", TEST_UNJOINED},
    {"calls-in-reverse", test_calls_in_reverse, "a", TEST_UNJOINED},
    {"scribbler", test_scribbler, "A AB", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
