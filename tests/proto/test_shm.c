/* The shm segment: its layout, queue heads, wake-ups and flight recorder. */
#include "proto/recorder.h"
#include "tests/proto/descriptor.h"
#include "tests/support/unit.h"

#include <pthread.h>
#include <sched.h>

#define MEMBERS 3
#define SIZE 7
/* Only a lost wake-up makes a sleeper reach it. */
#define LONG_SLEEP (60 * SECOND)

/* Two mappings of one shm segment, as two processes have. */
static struct shm mine, theirs;

static void map(struct shm *shm, int fd, uint32_t members, uint32_t size)
{
    struct error err;
    assert_int_equal(shm_map(shm, fd, members, size, &err), COLL_OK);
}

static int map_both(void **state UNUSED)
{
    CLEANUP(close_fd) int fd = descriptor_marked((off_t)shm_bytes(MEMBERS, SIZE));
    map(&mine, fd, MEMBERS, SIZE);
    map(&theirs, fd, MEMBERS, SIZE);
    return 0;
}

static int unmap_both(void **state UNUSED)
{
    shm_unmap(&mine);
    shm_unmap(&theirs);
    return 0;
}

static void assert_layout(const struct shm *shm)
{
    uint32_t last = shm->members - 1;
    const struct envelope *first_envelope = shm_envelopes(shm, 0, 0).envelopes;
    const struct envelope *last_envelope =
        shm_envelopes(shm, last, op_queue_count(shm->members) - 1).envelopes +
        shm->envelope_stride - 1;
    const void *bounce_buffers = shm->stats, *bounce_buffers_end = bounce_buffers;
    assert_int_equal(shm->bounce_buffers != NULL, shm->members <= MOST_MEMBERS_BOUNCED);
    if (shm->bounce_buffers) {
        bounce_buffers = shm_bounce_buffer(shm, first_envelope, false);
        bounce_buffers_end = shm_bounce_buffer(shm, last_envelope, true) + BOUNCE_BYTES;
        assert_ptr_equal(bounce_buffers_end, shm->stats);
    }
    const char *heads_end = (char *)(shm_queue_head(shm, 0, op_queue_count(shm->size) - 1) + 1);
    const char *log = shm_has_kernel_logs(shm) ? (char *)shm_kernel_log(shm, 0) : NULL;
    assert_true((uintptr_t)shm_replay_fence(shm, last, op_queue_count(shm->size)) <=
                (uintptr_t)shm_queue_head(shm, last, 0));
    assert_true(!log || heads_end <= log);
    const void *bounds[] = {shm->header,
                            shm->header + 1,
                            shm_sync_point(shm, 0, 0),
                            log ? log + shm_kernel_log_bytes(shm->size) : heads_end,
                            shm_sync_point(shm, 1, 0),
                            shm_sync_point(shm, shm->members, 0),
                            shm_poison_request(shm, 0, 0),
                            shm_poison_request(shm, last, SHM_SYNC_POINTS - 1) + 1,
                            shm->rank_blocks,
                            shm->rank_blocks + shm->members,
                            first_envelope,
                            last_envelope + 1,
                            bounce_buffers,
                            bounce_buffers_end,
                            (const char *)shm->header + shm->bytes};
    for (size_t i = 1; i < ARRAY_SIZE(bounds); i++) {
        assert_true((uintptr_t)bounds[i - 1] <= (uintptr_t)bounds[i]);
        if (i % 2 == 0)
            assert_int_equal(((uintptr_t)bounds[i] - (uintptr_t)bounds[0]) % (64 * KIB), 0);
    }
}

static void sections_are_aligned_and_apart(void **state UNUSED)
{
    static const uint32_t shapes[][2] = {
        {1, 1}, {3, 7}, {33, 33}, {1, MAX_RANKS}, {MAX_LOCAL_RANKS, MAX_RANKS}};
    for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
        CLEANUP(close_fd)
        int fd = descriptor_marked((off_t)shm_bytes(shapes[i][0], shapes[i][1]));
        CLEANUP(shm_unmap) struct shm shm;
        map(&shm, fd, shapes[i][0], shapes[i][1]);
        assert_layout(&shm);
        struct stat file;
        assert_false(fstat(fd, &file));
        assert_int_equal(file.st_blocks, 0);
    }
}

static void members_and_op_queues_share_nothing(void **state UNUSED)
{
    for (uint32_t member = 0; member < MEMBERS; member++) {
        for (uint32_t op_queue = 0; op_queue < op_queue_count(SIZE); op_queue++) {
            assert_int_equal(queue_head_acquire(shm_queue_head(&mine, member, op_queue), 0), 1);
            assert_int_equal(shm_queue_head(&theirs, member, op_queue)->seq, 1);
        }
        for (uint32_t op_queue = 0; op_queue < op_queue_count(MEMBERS); op_queue++) {
            struct envelope_ring ring = shm_envelopes(&mine, member, op_queue);
            for (uint64_t seq = 1; seq <= ring.count; seq++)
                assert_int_equal(envelope_at(ring, seq)->seq++, 0);
        }
        for (uint32_t sync_point = 0; sync_point < SHM_SYNC_POINTS; sync_point++)
            assert_int_equal(shm_sync_point(&mine, member, sync_point)->arrived++, 0);
    }
}

static void wrong_files_are_refused(void **state UNUSED)
{
    struct shm shm = {0};
    struct error err;
    CLEANUP(close_fd) int fd = descriptor_marked((off_t)shm_bytes(MEMBERS, SIZE) - 1);
    assert_int_equal(shm_map(&shm, fd, MEMBERS, SIZE, &err), COLL_ERR_NO_MEMORY);
    assert_int_equal(shm_map(&shm, -1, MEMBERS, SIZE, &err), COLL_ERR_NO_MEMORY);
    assert_contains(err.text, "file descriptors");
    shm_unmap(&shm);
}

static void queue_heads_go_by_ticket(void **state UNUSED)
{
    struct queue_head *head = shm_queue_head(&mine, 1, COLLECTIVE_OP_QUEUE);
    assert_int_equal(queue_head_acquire(head, 1), 0);
    assert_int_equal(queue_head_acquire(head, 0), 1);
    assert_int_equal(queue_head_acquire(head, 1), 0);
    assert_int_equal(queue_head_acquire(head, NO_TICKET), 0);
    queue_head_release(head, 0);

    /* A replay takes a seq but no ticket. */
    assert_int_equal(queue_head_acquire(head, NO_TICKET), 2);
    assert_int_equal(queue_head_acquire(head, 1), 0);
    queue_head_release(head, NO_TICKET);
    assert_int_equal(queue_head_acquire(head, 0), 0);
    assert_int_equal(queue_head_acquire(head, 2), 0);
    assert_int_equal(queue_head_acquire(head, 1), 3);
}

static void history_keeps_the_latest_calls(void **state UNUSED)
{
    struct call_record record = {.seq = 1, .op_queue = 4}, found;
    assert_false(shm_find_call(&theirs, 0, COLLECTIVE_OP_QUEUE, ANY_SEQ, &found));
    rank_block_record(mine.rank_blocks, &record, 100);
    record.seq = 2;
    rank_block_record(mine.rank_blocks, &record, 20)->lane = LANE_DAEMON;
    for (uint64_t seq = 1; seq <= SHM_RECORDER_CALLS; seq++) {
        assert_true(shm_find_call(&theirs, 0, 4, ANY_SEQ, &found));
        assert_int_equal(found.seq, 2);
        assert_int_equal(found.lane, LANE_DAEMON);
        rank_block_record(mine.rank_blocks, &(struct call_record){.seq = seq}, 0);
    }
    assert_false(shm_find_call(&theirs, 0, 4, ANY_SEQ, &found));
    assert_int_equal(theirs.rank_blocks->bytes, 120);

    rank_block_record(mine.rank_blocks,
                      &(struct call_record){.signature.collective = COLLECTIVE_COUNT}, 0);
    assert_true(shm_find_call(&theirs, 0, COLLECTIVE_OP_QUEUE, ANY_SEQ, &found));
    assert_int_equal(found.seq, SHM_RECORDER_CALLS);
}

static void only_sleepers_ring_the_bell(void **state UNUSED)
{
    shm_wake(&theirs, EVERY_MEMBER);
    uint32_t bell = shm_prepare_sleep(&mine, 1);
    assert_int_equal(bell, 0);
    shm_wake(&theirs, member_bit(0) | member_bit(2));
    assert_int_equal(mine.header->futex, bell);

    uint64_t deadline = clock_now() + MILLISECOND;
    shm_sleep(&mine, 1, bell, deadline);
    assert_true(clock_now() >= deadline);

    /* A wake-up between preparing and sleeping is not lost. */
    shm_wake(&theirs, member_bit(33));
    assert_int_equal(mine.header->sleepers, 0);
    deadline = clock_now() + LONG_SLEEP;
    shm_sleep(&mine, 1, bell, deadline);
    assert_true(clock_now() < deadline);
}

/* Returns false if it slept until the deadline. */
static bool sleep_until_set(const struct shm *shm, uint32_t member, _Atomic uint32_t *word,
                            uint32_t value)
{
    uint64_t deadline = clock_now() + LONG_SLEEP;
    while (clock_now() < deadline) {
        uint32_t bell = shm_prepare_sleep(shm, member);
        if (*word >= value)
            return true;
        shm_sleep(shm, member, bell, deadline);
    }
    return false;
}

static bool rally(const struct shm *shm, uint32_t member)
{
    _Atomic uint32_t *ball = &shm_sync_point(shm, 0, 0)->filled;
    for (uint32_t stroke = member; stroke < 2000; stroke += 2) {
        if (!sleep_until_set(shm, member, ball, stroke))
            return false;
        atomic_store_explicit(ball, stroke + 1, memory_order_release);
        shm_wake(shm, member_bit(!member));
    }
    return true;
}

static void *rally_back(void *succeeded)
{
    *(bool *)succeeded = rally(&theirs, 1);
    return NULL;
}

static void no_wake_up_is_lost(void **state UNUSED)
{
    pthread_t thread;
    bool returned = false;
    assert_false(pthread_create(&thread, NULL, rally_back, &returned));
    bool served = rally(&mine, 0);
    pthread_join(thread, NULL);
    assert_true(served && returned);
}

/* As a stream reads it. */
static uint64_t flag_word(const struct flag *flag)
{
    uint64_t word;
    memcpy(&word, flag, sizeof word);
    return word;
}

static void release_passes_one_members_waits(void **state UNUSED)
{
    enum { USED = 20, ORDERED = 9 };
    for (uint32_t member = 0; member < MEMBERS; member++)
        theirs.rank_blocks[member].sync_points_used = USED;
    shm_poison_request(&theirs, 1, ORDERED)->state = POISON_DUE;
    shm_release_streams(&mine, 1);

    for (uint32_t member = 0; member < MEMBERS; member++) {
        for (uint32_t sync_point = 0; sync_point < SHM_SYNC_POINTS; sync_point++) {
            struct flag *go = &shm_sync_point(&theirs, member, sync_point)->go;
            go->value = 0; /* A stream that passes resets it. */
            assert_int_equal(flag_word(go) > UINT32_MAX,
                             member == 1 && sync_point < USED && sync_point != ORDERED);
        }
    }
    shm_release_sync_point(&mine, 1, ORDERED);
    assert_true(flag_word(&shm_sync_point(&theirs, 1, ORDERED)->go) > UINT32_MAX);
}

#define shm_test(test) cmocka_unit_test_setup_teardown(test, map_both, unmap_both)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sections_are_aligned_and_apart),
        cmocka_unit_test(wrong_files_are_refused),
        shm_test(members_and_op_queues_share_nothing),
        shm_test(queue_heads_go_by_ticket),
        shm_test(history_keeps_the_latest_calls),
        shm_test(only_sleepers_ring_the_bell),
        shm_test(no_wake_up_is_lost),
        shm_test(release_passes_one_members_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
