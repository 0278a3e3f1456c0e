#include "proto/shm.h"
#include "tests/unit/core/descriptor.h"
#include "tests/unit/core/unit.h"

#include <pthread.h>
#include <sched.h>

#define MEMBERS 3
#define SIZE 7
/* Only a lost wake-up makes a sleeper reach it. */
#define LONG_SLEEP (60 * SECOND)

/* Two mappings of one board, as two processes have. */
static struct board mine, theirs;

static void map(struct board *board, int fd, uint32_t members, uint32_t size)
{
    struct fault fault;
    assert_int_equal(board_map(board, fd, members, size, &fault), COLL_OK);
}

static int map_both(void **state UNUSED)
{
    CLEANUP(close_fd) int fd = descriptor_marked((off_t)board_bytes(MEMBERS, SIZE));
    map(&mine, fd, MEMBERS, SIZE);
    map(&theirs, fd, MEMBERS, SIZE);
    return 0;
}

static int unmap_both(void **state UNUSED)
{
    board_unmap(&mine);
    board_unmap(&theirs);
    return 0;
}

static void assert_layout(const struct board *board)
{
    uint32_t last = board->members - 1;
    const struct post *last_post = board_posts(board, last, track_count(board->members) - 1) + 1;
    const void *annexes = board->ledgers, *annexes_end = annexes;
    assert_int_equal(board->annexes != NULL, board->members <= MOST_MEMBERS_ANNEXED);
    if (board->annexes) {
        annexes = board_annex(board, board_posts(board, 0, 0));
        annexes_end = board_annex(board, last_post) + ANNEX_BYTES;
        assert_ptr_equal(annexes_end, board->ledgers);
    }
    const void *bounds[] = {board->header,
                            board->header + 1,
                            board->gpu_counters,
                            board->gpu_counters + board->members,
                            board_gate(board, 0, 0),
                            board_gate(board, last, BOARD_GATES - 1) + 1,
                            board->desks,
                            board->desks + board->members,
                            board_seat(board, 0, 0),
                            board_seat(board, last, track_count(board->size) - 1) + 1,
                            board_posts(board, 0, 0),
                            last_post + 1,
                            annexes,
                            annexes_end,
                            (const char *)board->header + board->bytes};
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
        int fd = descriptor_marked((off_t)board_bytes(shapes[i][0], shapes[i][1]));
        CLEANUP(board_unmap) struct board board;
        map(&board, fd, shapes[i][0], shapes[i][1]);
        assert_layout(&board);
        struct stat file;
        assert_false(fstat(fd, &file));
        assert_int_equal(file.st_blocks, 0);
    }
}

static void members_and_tracks_share_nothing(void **state UNUSED)
{
    for (uint32_t member = 0; member < MEMBERS; member++) {
        for (uint32_t track = 0; track < track_count(SIZE); track++) {
            assert_int_equal(seat_take(board_seat(&mine, member, track), 0), 1);
            assert_int_equal(board_seat(&theirs, member, track)->turn, 1);
        }
        for (uint32_t i = 0; i < 2 * track_count(MEMBERS); i++)
            assert_int_equal(board_posts(&mine, member, i / 2)[i % 2].turn++, 0);
        for (uint32_t gate = 0; gate < BOARD_GATES; gate++)
            assert_int_equal(board_gate(&mine, member, gate)->arrived++, 0);
    }
}

static void wrong_files_are_refused(void **state UNUSED)
{
    struct board board = {0};
    struct fault fault;
    CLEANUP(close_fd) int fd = descriptor_marked((off_t)board_bytes(MEMBERS, SIZE) - 1);
    assert_int_equal(board_map(&board, fd, MEMBERS, SIZE, &fault), COLL_ERR_NO_MEMORY);
    assert_int_equal(board_map(&board, -1, MEMBERS, SIZE, &fault), COLL_ERR_NO_MEMORY);
    assert_contains(fault.text, "file descriptors");
    board_unmap(&board);
}

static void seats_go_by_ticket(void **state UNUSED)
{
    struct seat *seat = board_seat(&mine, 1, COLLECTIVE_TRACK);
    assert_int_equal(seat_take(seat, 1), 0);
    assert_int_equal(seat_take(seat, 0), 1);
    assert_int_equal(seat_take(seat, 1), 0);
    assert_int_equal(seat_take(seat, NO_TICKET), 0);
    seat_release(seat, 0);

    /* A replay takes a turn but no ticket. */
    assert_int_equal(seat_take(seat, NO_TICKET), 2);
    assert_int_equal(seat_take(seat, 1), 0);
    seat_release(seat, NO_TICKET);
    assert_int_equal(seat_take(seat, 0), 0);
    assert_int_equal(seat_take(seat, 2), 0);
    assert_int_equal(seat_take(seat, 1), 3);
}

static void history_keeps_the_latest_calls(void **state UNUSED)
{
    struct record record = {.turn = 1, .track = 4}, found;
    assert_false(desk_last_call(theirs.desks, COLLECTIVE_TRACK, &found));
    desk_record(mine.desks, &record, 100);
    record.turn = 2;
    desk_record(mine.desks, &record, 20)->lane = LANE_DAEMON;
    for (uint64_t turn = 1; turn <= BOARD_HISTORY; turn++) {
        assert_true(desk_last_call(theirs.desks, 4, &found));
        assert_int_equal(found.turn, 2);
        assert_int_equal(found.lane, LANE_DAEMON);
        desk_record(mine.desks, &(struct record){.turn = turn}, 0);
    }
    assert_false(desk_last_call(theirs.desks, 4, &found));
    assert_int_equal(theirs.desks->bytes, 120);

    desk_record(mine.desks, &(struct record){.signature.collective = COLLECTIVE_COUNT}, 0);
    assert_true(desk_last_call(theirs.desks, COLLECTIVE_TRACK, &found));
    assert_int_equal(found.turn, BOARD_HISTORY);
}

static void only_sleepers_ring_the_bell(void **state UNUSED)
{
    board_wake(&theirs, EVERY_MEMBER);
    uint32_t bell = board_prepare_sleep(&mine, 1);
    assert_int_equal(bell, 0);
    board_wake(&theirs, member_bit(0) | member_bit(2));
    assert_int_equal(mine.header->bell, bell);

    uint64_t deadline = clock_now() + MILLISECOND;
    board_sleep(&mine, 1, bell, deadline);
    assert_true(clock_now() >= deadline);

    /* A wake-up between preparing and sleeping is not lost. */
    board_wake(&theirs, member_bit(33));
    assert_int_equal(mine.header->sleepers, 0);
    deadline = clock_now() + LONG_SLEEP;
    board_sleep(&mine, 1, bell, deadline);
    assert_true(clock_now() < deadline);
}

/* Returns false if it slept until the deadline. */
static bool sleep_until_set(const struct board *board, uint32_t member, _Atomic uint32_t *word,
                            uint32_t value)
{
    uint64_t deadline = clock_now() + LONG_SLEEP;
    while (clock_now() < deadline) {
        uint32_t bell = board_prepare_sleep(board, member);
        if (*word >= value)
            return true;
        board_sleep(board, member, bell, deadline);
    }
    return false;
}

static bool rally(const struct board *board, uint32_t member)
{
    _Atomic uint32_t *ball = &board_gate(board, 0, 0)->filled;
    for (uint32_t stroke = member; stroke < 2000; stroke += 2) {
        if (!sleep_until_set(board, member, ball, stroke))
            return false;
        atomic_store_explicit(ball, stroke + 1, memory_order_release);
        board_wake(board, member_bit(!member));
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
    for (uint32_t member = 0; member < MEMBERS; member++) {
        theirs.desks[member].gates_used = USED;
        theirs.intact[member].value = 1;
    }
    board_poison_order(&theirs, 1, ORDERED)->state = POISON_DUE;
    board_release_streams(&mine, 1);

    for (uint32_t member = 0; member < MEMBERS; member++) {
        for (uint32_t gate = 0; gate < BOARD_GATES; gate++) {
            struct flag *go = &board_gate(&theirs, member, gate)->go;
            go->value = 0; /* A stream that passes resets it. */
            assert_int_equal(flag_word(go) > UINT32_MAX,
                             member == 1 && gate < USED && gate != ORDERED);
        }
        for (int counter = 0; counter < COUNTER_COUNT; counter++)
            assert_true(flag_word(&theirs.gpu_counters[member].of[counter].flag) > UINT32_MAX);
        assert_int_equal(flag_word(&theirs.intact[member]), (uint64_t)(member == 1) << 32);
    }
    board_release_gate(&mine, 1, ORDERED);
    assert_true(flag_word(&board_gate(&theirs, 1, ORDERED)->go) > UINT32_MAX);
}

#define board_test(test) cmocka_unit_test_setup_teardown(test, map_both, unmap_both)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sections_are_aligned_and_apart),
        cmocka_unit_test(wrong_files_are_refused),
        board_test(members_and_tracks_share_nothing),
        board_test(seats_go_by_ticket),
        board_test(history_keeps_the_latest_calls),
        board_test(only_sleepers_ring_the_bell),
        board_test(no_wake_up_is_lost),
        board_test(release_passes_one_members_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
