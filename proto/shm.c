#include "proto/shm.h"

#include "base/backoff.h"
#include "proto/stats.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* A multiple of every page size, so that sections can be pinned apart. */
#define SECTION (64 * KIB)

_Static_assert(sizeof(struct signature) == 24 && sizeof(struct request) == 128 &&
                   sizeof(struct gate) == 64 && sizeof(struct seat) == 64 &&
                   sizeof(struct post) == 17024 && sizeof(struct desk) == 35968 &&
                   sizeof(struct board_header) == 896,
               "a new layout needs a new CLIENT_PROTOCOL");

struct layout {
    size_t gpu_counters, intact, gates, gates_bytes, poison_orders, desks, seats, posts, annexes,
        ledgers, end;
};

static struct layout layout_for(size_t members, uint32_t size)
{
    struct layout at = {.gpu_counters = SECTION};
    at.intact = at.gpu_counters + members * sizeof(struct counters);
    at.gates = round_up(at.intact + members * sizeof(struct flag), SECTION);
    at.gates_bytes =
        round_up(BOARD_GATES * sizeof(struct gate) + track_count(size) * sizeof(uint32_t), SECTION);
    at.poison_orders = at.gates + members * at.gates_bytes;
    at.desks =
        at.poison_orders + round_up(members * BOARD_GATES * sizeof(struct poison_order), SECTION);
    at.seats = at.desks + round_up(members * sizeof(struct desk), SECTION);
    at.posts = at.seats + round_up(members * track_count(size) * sizeof(struct seat), SECTION);
    size_t posts = 2 * members * track_count((uint32_t)members);
    at.annexes = at.posts + round_up(posts * sizeof(struct post), SECTION);
    at.ledgers = at.annexes + (members <= MOST_MEMBERS_ANNEXED ? posts * ANNEX_BYTES : 0);
    at.end = at.ledgers + round_up(members * KEEPER_COUNT * sizeof(struct ledger), SECTION);
    return at;
}

size_t board_bytes(uint32_t members, uint32_t size)
{
    return layout_for(members, size).end;
}

coll_status board_map(struct board *board, int fd, uint32_t members, uint32_t size,
                      struct fault *fault)
{
    struct layout at = layout_for(members, size);
    struct stat file;
    if (fstat(fd, &file) || (uint64_t)file.st_size != at.end)
        return fault_set(fault, COLL_ERR_NO_MEMORY,
                         "the communicator's board did not arrive: out of file descriptors?");
    char *base = mmap(NULL, at.end, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "cannot map the communicator's board: %s",
                         strerror(errno));
    madvise(base, at.end, MADV_DONTDUMP); /* A core dump would fill in all the holes. */
    *board = (struct board){.header = (void *)base,
                            .gpu_counters = (void *)(base + at.gpu_counters),
                            .intact = (void *)(base + at.intact),
                            .gates = (void *)(base + at.gates),
                            .gates_bytes = at.gates_bytes,
                            .poison_orders = (void *)(base + at.poison_orders),
                            .desks = (void *)(base + at.desks),
                            .seats = (void *)(base + at.seats),
                            .posts = (void *)(base + at.posts),
                            .annexes = at.annexes < at.ledgers ? base + at.annexes : NULL,
                            .ledgers = (void *)(base + at.ledgers),
                            .bytes = at.end,
                            .members = members,
                            .size = size};
    return COLL_OK;
}

void board_unmap(struct board *board)
{
    if (board->header)
        munmap(board->header, board->bytes);
    board->header = NULL;
}

/* Readers copy an entry and check the copy, since another process may be writing it anyway. */
__attribute__((no_sanitize("thread"))) struct record *
desk_record(struct desk *desk, const struct record *record, uint64_t bytes)
{
    uint64_t index = atomic_fetch_add_explicit(&desk->calls, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&desk->bytes, bytes, memory_order_relaxed);
    struct record *entry = &desk->history[index % BOARD_HISTORY];
    *entry = *record;
    return entry;
}

bool desk_last_call(const struct desk *desk, uint32_t track, struct record *record)
{
    uint64_t calls = atomic_load(&desk->calls);
    for (uint64_t back = 1; back <= min_u64(calls, BOARD_HISTORY); back++) {
        *record = *(const volatile struct record *)&desk->history[(calls - back) % BOARD_HISTORY];
        if ((track == ANY_TRACK || record->track == track) &&
            record->signature.collective < COLLECTIVE_COUNT)
            return true;
    }
    return false;
}

uint32_t board_prepare_sleep(const struct board *board, uint32_t member)
{
    uint32_t bell = atomic_load(&board->header->bell);
    atomic_fetch_or(&board->header->sleepers, member_bit(member));
    atomic_thread_fence(memory_order_seq_cst);
    return bell;
}

void board_sleep(const struct board *board, uint32_t member, uint32_t bell, uint64_t deadline)
{
    struct timespec until = timespec_from(deadline);
    syscall(SYS_futex, &board->header->bell, FUTEX_WAIT_BITSET, bell, &until, NULL,
            member_bit(member));
}

void board_wake(const struct board *board, uint32_t member_bits)
{
    struct board_header *header = board->header;
    atomic_thread_fence(memory_order_seq_cst);
    member_bits &= atomic_load_explicit(&header->sleepers, memory_order_relaxed);
    if (!member_bits)
        return;
    atomic_fetch_and(&header->sleepers, ~member_bits);
    atomic_fetch_add(&header->bell, 1);
    if (syscall(SYS_futex, &header->bell, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, member_bits) > 0)
        patience_note_waking();
}

void board_release_gate(const struct board *board, uint32_t member, uint32_t gate)
{
    atomic_store(&board_gate(board, member, gate)->go.failed, 1);
    atomic_store(&board_poison_order(board, member, gate)->state, POISON_NONE);
}

void board_release_streams(const struct board *board, uint32_t member)
{
    uint32_t used = board_gates_used(board, member);
    if (!used)
        return;
    for (uint32_t other = 0; other < board->members; other++)
        atomic_store(&board->intact[other].value, 0);
    atomic_store(&board->intact[member].failed, 1);
    for (uint32_t other = 0; other < board->members; other++)
        for (int counter = 0; counter < COUNTER_COUNT; counter++)
            atomic_store(&board->gpu_counters[other].of[counter].flag.failed, 1);
    for (uint32_t gate = 0; gate < used; gate++)
        if (!atomic_load(&board_poison_order(board, member, gate)->state))
            atomic_store(&board_gate(board, member, gate)->go.failed, 1);
}
