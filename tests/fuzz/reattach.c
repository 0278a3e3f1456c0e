/*
 * Clients that return after a daemon's end. They bring memory and a shm segment that they have
 * written over, say anything of themselves, and go. Nothing of theirs may outlast them.
 */
#include "tests/fuzz/message.h"
#include "tests/fuzz/rig.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define MOST_MEMBERS 3
#define MOST_STEPS 12

struct job {
    struct rpc_client clients[MOST_MEMBERS];
    struct shm shm;
    int segment, region, doorbell;
    uint32_t size;
};

/* A process does not see its own locks, so the input says which members live. */
static _Atomic uint32_t living;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-*): the linker's names
__typeof__(shm_member_is_locked) __wrap_shm_member_is_locked;

bool __wrap_shm_member_is_locked(UNUSED int fd, uint32_t member, uint32_t *pid)
{
    *pid = 0;
    return living & member_bit(member);
}
// NOLINTEND(bugprone-reserved-identifier,cert-*)

static int memfd_make(size_t bytes)
{
    int fd = memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECK(fd >= 0 && !ftruncate(fd, (off_t)bytes));
    CHECK(!fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
    return fd;
}

static void job_open(struct job *job, uint32_t size)
{
    struct error err;
    *job = (struct job){.segment = memfd_make(shm_bytes(size, size)),
                        .region = memfd_make(RAW_REGION_BYTES),
                        .doorbell = -1,
                        .size = size};
    CHECK(!shm_map(&job->shm, job->segment, size, size, &err));
    CLEANUP(rpc_close) struct rpc_client lost;
    raw_rpc(&lost, rig_daemon());
    for (uint32_t member = 0; member < size; member++)
        CHECK(!rpc_open_again(&job->clients[member], &lost, 0, &err));
    living = UINT32_MAX;
}

static void job_close(struct job *job)
{
    living = 0;
    for (uint32_t member = 0; member < job->size; member++)
        rpc_close(&job->clients[member]);
    shm_unmap(&job->shm);
    close_fd(&job->segment);
    close_fd(&job->region);
    close_fd(&job->doorbell);
    CHECK(daemon_await_empty(rig_daemon()));
}

static void *member_invent(const struct job *job, uint32_t member,
                           const ProtobufCMessageDescriptor *type, struct input *input)
{
    bool reattaches = type == &colld__join__descriptor;
    const struct hint hints[] = {{"reattach", .number = reattaches},
                                 {"handle", .number = 1},
                                 {"id", .number = 1},
                                 {"region", .number = 1},
                                 {"rank", .number = member},
                                 {"size", .number = job->size},
                                 {"bytes", .number = RAW_REGION_BYTES},
                                 {"count", .number = 100},
                                 {"collective", .number = COLLECTIVE_ALLREDUCE},
                                 {"name", .text = "job"},
                                 {"topic", .text = member ? "history" : "inspect"},
                                 {"uuid", .text = "sixteen bytes..."},
                                 {0}};
    return message_invent(type, input, hints);
}

static int job_choose_file(const struct job *job, int usual, struct input *input)
{
    uint8_t choice = input_byte(input);
    return choice < 240 ? usual : (int[]){job->segment, job->region, -1}[choice % 3];
}

static void member_reattach(struct job *job, uint32_t member, struct input *input)
{
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    Colld__Join *join = member_invent(job, member, &colld__join__descriptor, input);
    join->reattach += !join->reattach; /* Another join could wait for long. */
    if (!rpc_call_with_fd(&job->clients[member], RPC(JOIN, join, join),
                          job_choose_file(job, job->segment, input), RPC_TIMEOUT,
                          COLLD__REPLY__BODY_JOINED, &reply, &(struct error){0})) {
        close_fd(&job->doorbell);
        job->doorbell = dup(reply.fds[0]);
    }
    colld__join__free_unpacked(join, NULL);
}

static void member_restore(struct job *job, uint32_t member, struct input *input)
{
    Colld__Region *region = member_invent(job, member, &colld__region__descriptor, input);
    rpc_call_with_fd(&job->clients[member], RPC(RESTORE, restore, region),
                     job_choose_file(job, job->region, input), RPC_TIMEOUT,
                     COLLD__REPLY__BODY_REGION, NULL, &(struct error){0});
    colld__region__free_unpacked(region, NULL);
}

static void member_say(struct job *job, uint32_t member, struct input *input)
{
    Colld__Rpc *ask = member_invent(job, member, &colld__rpc__descriptor, input);
    ask->id = 0;
    rpc_send(&job->clients[member], ask, &(struct error){0});
    colld__rpc__free_unpacked(ask, NULL);
}

static void member_die(struct job *job, uint32_t member, UNUSED struct input *input)
{
    living &= ~member_bit(member);
    shutdown(job->clients[member].socket, SHUT_RDWR);
}

static void member_scribble(struct job *job, UNUSED uint32_t member, struct input *input)
{
    rig_scribble(&job->shm, input);
    eventfd_write(job->doorbell, 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static void (*const steps[])(struct job *, uint32_t, struct input *) = {
        member_reattach, member_restore, member_say, member_die, member_scribble};
    struct input input = {bytes, size};
    struct job job;
    job_open(&job, 1 + input_byte(&input) % MOST_MEMBERS);
    for (int step = 0; step < MOST_STEPS && input.size; step++) {
        uint32_t member = input_byte(&input) % job.size;
        steps[input_byte(&input) % ARRAY_SIZE(steps)](&job, member, &input);
        rig_await(&job.clients[member]);
    }
    job_close(&job);
    return 0;
}
