#include "proto/shm.h"

#include "base/backoff.h"
#include "proto/stats.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* A multiple of every page size, so that sections can be pinned apart. */
#define SECTION (64 * KIB)

_Static_assert(sizeof(struct signature) == 24 && sizeof(struct request) == 128 &&
                   sizeof(struct sync_point) == 64 && sizeof(struct queue_head) == 64 &&
                   sizeof(struct envelope) == 17024 && sizeof(struct rank_block) == 36608 &&
                   sizeof(struct shm_header) == 1536 &&
                   sizeof(struct kernel_log) <= KERNEL_LOG_BYTES &&
                   sizeof(struct net_queue) <= NET_QUEUE_STRIDE,
               "a new layout needs a new CLIENT_PROTOCOL");

/* Where each section starts. */
struct shm_layout {
    size_t sync_points, heads, kernel_log, gpu_section_bytes, poison_requests, rank_blocks,
        envelopes, bounce_buffers, stats, net_queues, end;
};

static uint32_t envelope_stride(size_t members)
{
    return members <= MOST_MEMBERS_BOUNCED ? SENDER_ENVELOPES : 2;
}

static struct shm_layout layout_for(size_t members, uint32_t size)
{
    struct shm_layout at = {.sync_points = SECTION};
    at.heads = at.sync_points + SHM_SYNC_POINTS * sizeof(struct sync_point) +
               round_up(op_queue_count(size) * sizeof(uint32_t), 2 * sizeof(struct queue_head));
    at.kernel_log = round_up(at.heads + op_queue_count(size) * sizeof(struct queue_head), SECTION);
    at.gpu_section_bytes = at.kernel_log - at.sync_points +
                           (members <= KERNEL_MAX_RANKS ? shm_kernel_log_bytes(size) : 0);
    at.poison_requests = at.sync_points + members * at.gpu_section_bytes;
    at.rank_blocks = at.poison_requests +
                     round_up(members * SHM_SYNC_POINTS * sizeof(struct poison_request), SECTION);
    at.envelopes = at.rank_blocks + round_up(members * sizeof(struct rank_block), SECTION);
    size_t rings = members * op_queue_count((uint32_t)members);
    at.bounce_buffers =
        at.envelopes +
        round_up(rings * envelope_stride(members) * sizeof(struct envelope), SECTION);
    at.stats = at.bounce_buffers + (members <= MOST_MEMBERS_BOUNCED ? rings * 2 * BOUNCE_BYTES : 0);
    at.net_queues =
        at.stats + round_up(members * WRITER_COUNT * sizeof(struct call_stats), SECTION);
    at.end = at.net_queues + (members < size ? members * NET_QUEUE_KINDS * NET_QUEUE_STRIDE : 0);
    return at;
}

size_t shm_bytes(uint32_t members, uint32_t size)
{
    return layout_for(members, size).end;
}

coll_status shm_map(struct shm *shm, int fd, uint32_t members, uint32_t size, struct error *err)
{
    struct shm_layout at = layout_for(members, size);
    struct stat file;
    if (fstat(fd, &file) || (uint64_t)file.st_size != at.end)
        return error_set(
            err, COLL_ERR_NO_MEMORY,
            "the communicator's shared memory did not arrive: out of file descriptors?");
    char *base = mmap(NULL, at.end, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot map the communicator's shared memory: %s",
                         strerror(errno));
    madvise(base, at.end, MADV_DONTDUMP); /* A core dump would fill in all the holes. */
    *shm = (struct shm){.header = (void *)base,
                        .sync_points = (void *)(base + at.sync_points),
                        .heads = (void *)(base + at.heads),
                        .kernel_log = members <= KERNEL_MAX_RANKS ? base + at.kernel_log : NULL,
                        .gpu_section_bytes = at.gpu_section_bytes,
                        .poison_requests = (void *)(base + at.poison_requests),
                        .rank_blocks = (void *)(base + at.rank_blocks),
                        .envelopes = (void *)(base + at.envelopes),
                        .bounce_buffers =
                            at.bounce_buffers < at.stats ? base + at.bounce_buffers : NULL,
                        .stats = (void *)(base + at.stats),
                        .net_queues = members < size ? base + at.net_queues : NULL,
                        .bytes = at.end,
                        .members = members,
                        .size = size,
                        .envelope_stride = envelope_stride(members)};
    return COLL_OK;
}

void shm_unmap(struct shm *shm)
{
    if (shm->header)
        munmap(shm->header, shm->bytes);
    shm->header = NULL;
}

static struct flock member_lock(uint32_t member)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

bool shm_lock_member(int fd, uint32_t member)
{
    struct flock lock = member_lock(member);
    return !fcntl(fd, F_SETLK, &lock);
}

bool shm_member_is_locked(int fd, uint32_t member, uint32_t *pid)
{
    struct flock lock = member_lock(member);
    bool locked = fcntl(fd, F_GETLK, &lock) || (lock.l_type != F_UNLCK && lock.l_pid != -1);
    *pid = locked && lock.l_pid > 0 ? (uint32_t)lock.l_pid : 0;
    return locked;
}

void shm_post_error(const struct shm *shm, const struct error *err)
{
    struct shm_header *header = shm->header;
    if (atomic_exchange(&header->first_error.claimed, 1))
        return;
    memcpy(header->first_error.text, err->text, strlen(err->text) + 1);
    atomic_store(&header->first_error.status, err->status);
}

bool shm_read_error(const struct shm *shm, bool from_ranks, struct error *err)
{
    const struct shm_header *header = shm->header;
    const char *text = header->text;
    uint32_t status = atomic_load(&header->status);
    if (!status && from_ranks) {
        status = atomic_load(&header->first_error.status);
        text = header->first_error.text;
    }
    if (!status)
        return false;
    err->status = (coll_status)status;
    memcpy(err->text, text, ERROR_TEXT_SIZE - 1);
    err->text[ERROR_TEXT_SIZE - 1] = '\0';
    return true;
}

struct call_record *rank_block_record(struct rank_block *rank_block,
                                      const struct call_record *record, uint64_t bytes)
{
    atomic_fetch_add_explicit(&rank_block->bytes, bytes, memory_order_relaxed);
    return recorder_write(
        rank_block, atomic_fetch_add_explicit(&rank_block->calls, 1, memory_order_relaxed), record);
}

__attribute__((no_sanitize("thread"))) void
rank_block_withdraw(struct rank_block *rank_block, struct call_record *entry, uint64_t bytes)
{
    entry->seq = 0;
    atomic_fetch_add(&rank_block->withdrawn, 1);
    atomic_fetch_sub(&rank_block->bytes, bytes);
}

uint32_t shm_prepare_sleep(const struct shm *shm, uint32_t member)
{
    uint32_t seen = atomic_load(&shm->header->futex);
    atomic_fetch_or(&shm->header->sleepers, member_bit(member));
    atomic_thread_fence(memory_order_seq_cst);
    return seen;
}

void shm_sleep(const struct shm *shm, uint32_t member, uint32_t seen, uint64_t deadline)
{
    struct timespec until = timespec_from(deadline);
    syscall(SYS_futex, &shm->header->futex, FUTEX_WAIT_BITSET, seen, &until, NULL,
            member_bit(member));
}

void shm_wake(const struct shm *shm, uint32_t member_bits)
{
    struct shm_header *header = shm->header;
    atomic_thread_fence(memory_order_seq_cst);
    member_bits &= atomic_load_explicit(&header->sleepers, memory_order_relaxed);
    if (!member_bits)
        return;
    atomic_fetch_and(&header->sleepers, ~member_bits);
    atomic_fetch_add(&header->futex, 1);
    if (syscall(SYS_futex, &header->futex, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, member_bits) > 0)
        backoff_note_waking();
}

void shm_release_sync_point(const struct shm *shm, uint32_t member, uint32_t sync_point)
{
    atomic_store(&shm_sync_point(shm, member, sync_point)->go.failed, 1);
    atomic_store(&shm_poison_request(shm, member, sync_point)->state, POISON_NONE);
}

void shm_note_exit(const struct shm *shm, uint32_t member)
{
    for (uint32_t other = 0; shm_has_kernel_logs(shm) && other < shm->members; other++)
        __atomic_fetch_or(&shm_kernel_log(shm, other)->exited, 1U << member, __ATOMIC_RELAXED);
}

void shm_release_streams(const struct shm *shm, uint32_t member)
{
    uint32_t used = shm_sync_points_used(shm, member);
    if (shm_has_kernel_logs(shm))
        __atomic_store_n(&shm_kernel_log(shm, member)->streams_released, 1, __ATOMIC_SEQ_CST);
    for (uint32_t sync_point = 0; sync_point < used; sync_point++)
        if (!atomic_load(&shm_poison_request(shm, member, sync_point)->state))
            atomic_store(&shm_sync_point(shm, member, sync_point)->go.failed, 1);
}
