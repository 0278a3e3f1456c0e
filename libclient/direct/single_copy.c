#include "libclient/direct/single_copy.h"

#include "base/kernel_file.h"
#include "base/mailbox.h"
#include "libclient/call/lease.h"
#include "libclient/comm/failure.h"
#include "libclient/direct/bounce.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/uio.h>

/* More readers of one block queue for its pages, and a staged copy serves them all. */
#define MOST_READERS 3

#define SIZE_CLASSES 32

/* The first turns of a trial find cold caches, and the very first ones a ring without pages. */
static const struct choice_rules rules = {
    .period = 1024, .trial = 4, .first_period = 16, .handicap = 100};

struct single_copy_way {
    struct choice choice; /* as a root */
    bool stages;
};

static uint64_t block_bytes(const struct call *call)
{
    return shapes_longest(call->spec.shapes) * dtype_size(call->spec.signature.dtype);
}

static bool single_copy_suits(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    const struct collective_traits *traits = signature_traits(signature);
    bool has_one_reader = traits->per_rank[SIDE_INPUT] || traits->party[SIDE_OUTPUT] != PARTY_ALL;
    return !traits->reduces && call->op_queue->size > 1 &&
           (has_one_reader || call->op_queue->size <= MOST_READERS + 1) &&
           block_bytes(call) >= max_u64(call->comm->tuning.from[SWITCH_SINGLE_COPY], 1);
}

static void *anchor_run(void *argument)
{
    struct coll_comm *comm = argument;
    comm->rank_block->anchor.thread = gettid();
    while (sem_wait(&comm->anchor.closed))
        continue;
    return NULL;
}

static void anchor_open(struct coll_comm *comm)
{
    struct shown_anchor *shown = &comm->rank_block->anchor;
    comm->anchor.tried = true;
    comm->anchor.nonce = shown->nonce = process_identity() ^ comm->id;
    shown->address = (uintptr_t)&comm->anchor.nonce;
    sem_init(&comm->anchor.closed, 0, 0);
    comm->anchor.is_open = !thread_start(&comm->anchor.thread, "collclient-cma", anchor_run, comm);
    while (comm->anchor.is_open && !shown->thread)
        sched_yield();
}

/* The kernel wakes a joiner a moment before the thread's id stops working. */
void anchor_close(struct coll_comm *comm)
{
    if (!comm->anchor.is_open)
        return;
    pid_t thread = comm->rank_block->anchor.thread;
    comm->anchor.is_open = false;
    sem_post(&comm->anchor.closed);
    pthread_join(comm->anchor.thread, NULL);
    for (int tries = 0; tries < 1000 && !tgkill(getpid(), thread, 0); tries++)
        usleep(10);
}

/* The nonce comes along, since another process may have got the thread's id. Sets errno. */
static bool anchor_read(const struct shown_anchor *anchor, void *to, const void *from, size_t bytes)
{
    uint64_t nonce = 0;
    struct iovec local[] = {{&nonce, sizeof nonce}, {to, bytes}};
    struct iovec remote[] = {{(void *)(uintptr_t)anchor->address, sizeof nonce},
                             {(void *)from, bytes}};
    ssize_t got = process_vm_readv(anchor->thread, local, 2, remote, 2, 0);
    if (got >= 0 || errno == EFAULT)
        errno = nonce == anchor->nonce ? EFAULT : ESRCH;
    return got == (ssize_t)(sizeof nonce + bytes) && nonce == anchor->nonce;
}

static bool member_is_in(const _Atomic uint64_t *set, uint32_t member)
{
    return set[member / 64] >> member % 64 & 1;
}

/* The kernel reads no device's memory for others, and none of a process that has changed user. */
static bool input_is_readable(const struct call *call)
{
    const struct operand *input = &call->spec.operands[SIDE_INPUT];
    struct byte_range range = spec_next_range(&call->spec, SIDE_INPUT, &(uint32_t){0});
    char byte;
    return input->where.memory != GPU_MEMORY_PINNED && prctl(PR_GET_DUMPABLE) == 1 &&
           anchor_read(&call->comm->rank_block->anchor, &byte, range.start, range.bytes > 0);
}

static bool is_root(const struct call *call)
{
    return call->op_queue->self == call->spec.signature.root;
}

static bool input_lease(struct call *call)
{
    struct coll_comm *comm = call->comm;
    const struct op_queue *op_queue = call->op_queue;
    const struct operand *input = &call->spec.operands[SIDE_INPUT];
    if (!input->span || input->region || call->spec.overwrites)
        return false;
    if (!comm->anchor.tried)
        anchor_open(comm);
    bool accepted = comm->anchor.is_open;
    for (uint32_t peer = 0; accepted && peer < op_queue->size; peer++)
        accepted = peer == op_queue->self ||
                   member_is_in(comm->rank_block->anchor.readers, op_queue->peers[peer].member);
    return accepted && input_is_readable(call) && lease_open_private(call);
}

bool single_copy_offer(struct call *call, struct envelope *envelope)
{
    struct op_queue *op_queue = call->op_queue;
    envelope->stages_next = true;
    envelope->offered_at = 0;
    if (!single_copy_suits(call) ||
        !(op_queue->ways || (op_queue->ways = calloc((size_t)COLLECTIVE_COUNT * SIZE_CLASSES,
                                                     sizeof *op_queue->ways))))
        return false;
    uint64_t class = min_u64(63 - __builtin_clzll(block_bytes(call)), SIZE_CLASSES - 1);
    struct single_copy_way *way = call->host.way =
        &op_queue->ways[(size_t)call->spec.signature.collective * SIZE_CLASSES + class];
    if (is_root(call))
        envelope->stages_next = !choice_make(&way->choice, rules);
    return !way->stages && input_lease(call);
}

/* Reading the clock takes a hundredth of a short call, so this goes by the call's start. */
void single_copy_note_offered(struct call *call, struct envelope *envelope)
{
    uint64_t started = call->host.timing.started;
    envelope->offered_at = envelope->bounced || !started ? clock_now() : started;
    call->host.offering_time = started ? envelope->offered_at - started : 0;
}

static void anchors_probe(const struct call *call)
{
    const struct coll_comm *comm = call->comm;
    uint32_t self = comm->member;
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++) {
        struct shown_anchor *anchor =
            &comm->shm.rank_blocks[call->op_queue->peers[peer].member].anchor;
        if (peer == call->op_queue->self || !anchor->thread ||
            member_is_in(anchor->readers, self) || member_is_in(anchor->refused, self))
            continue;
        _Atomic uint64_t *set =
            anchor_read(anchor, NULL, NULL, 0) ? anchor->readers : anchor->refused;
        atomic_fetch_or(&set[self / 64], 1ULL << self % 64);
    }
}

/* This thread may have been busy with another call since the last rank came. */
static uint64_t meeting_time(const struct call *call)
{
    uint64_t latest = 0;
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++)
        latest =
            max_u64(latest, op_queue_envelope(call->op_queue, peer, call->host.seq)->offered_at);
    return latest;
}

void single_copy_note_met(struct call *call)
{
    anchors_probe(call);
    call->host.way->stages =
        op_queue_envelope(call->op_queue, call->spec.signature.root, call->host.seq)->stages_next;
    if (is_root(call))
        call->host.meeting_time = meeting_time(call);
}

/* A sender that bounces its message does not wait for the second copy, which takes about as long.
 */
void single_copy_note_done(struct call *call)
{
    if (!is_root(call))
        return;
    bool saw_half = call_strand(call) == STRAND_SENDS && all_have_bounced(call);
    uint64_t now = clock_now();
    uint64_t time = call->host.offering_time + now - min_u64(call->host.meeting_time, now);
    choice_learn(&call->host.way->choice, call->host.single_copy, block_bytes(call),
                 time * (saw_half ? 2 : 1));
}

/* An anchor that has gone is its rank's failure or death, which the daemon reports. */
bool single_copy_read(struct call *call, uint32_t member, const struct work *work)
{
    struct coll_comm *comm = call->comm;
    comm->rank_block->anchor.reading = gettid();
    bool copied =
        anchor_read(&comm->shm.rank_blocks[member].anchor, work->job.outputs[0],
                    (const void *)((uintptr_t)work->job.inputs[0] & ~REMOTE_ADDRESS), work->bytes);
    comm->rank_block->anchor.reading = 0;
    if (copied)
        return true;
    if (errno != ESRCH) {
        struct error err;
        error_format(
            &err, COLL_ERR_INVALID,
            "cannot read the input of %s (%s); the switch point single_copy turns that off",
            RANK_NAME(comm->global_ranks, comm->local_ranks[member]), strerror(errno));
        comm_fail(comm, &err);
    }
    return false;
}

/* A thread that is stopped or dead has left the system call. */
static bool thread_may_be_reading(pid_t thread)
{
    char text[KERNEL_FILE_BYTES];
    const char *name_end =
        strrchr(kernel_file_read(text, "/proc/%d/task/%d/stat", thread, thread), ')');
    return name_end && !strchr("TtZX", name_end[2]);
}

bool single_copy_is_being_read(const struct call *call)
{
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++) {
        pid_t thread =
            call->comm->shm.rank_blocks[call->op_queue->peers[peer].member].anchor.reading;
        if (thread && thread_may_be_reading(thread))
            return true;
    }
    return false;
}
