/*
 * How long a member's finished calls took, for metrics and traces. Each member has two ledgers on
 * the board, so that each has one writer: the rank enters the calls of the direct lane, and the
 * daemon all others.
 *
 * Reading the clock twice would slow the quickest calls by a sixth. So unless a trace is being
 * taken, a small blocking call is timed only from when it has spun for a few microseconds. One that
 * never does counts in the first bucket, with no time.
 */
#pragma once

#include "proto/shm.h"

#define LEDGER_SPANS 2048
#define LATENCY_BUCKETS 13

/* The longest call that each bucket takes. */
extern const uint64_t latency_bounds[LATENCY_BUCKETS];

/* Monotonic nanoseconds. Zero where the clock was not read. */
struct timing {
    uint64_t started;
    uint64_t met; /* all ranks had arrived */
};

struct tally {
    _Atomic uint64_t calls[LATENCY_BUCKETS];
    _Atomic uint64_t bytes, nanoseconds, nanoseconds_waited;
};

struct span {
    struct record record;
    struct timing timing;
    uint64_t ended;
};

struct ledger {
    APART struct tally tallies[COLLECTIVE_COUNT];
    _Atomic uint64_t span_count; /* spans are written only during a trace */
    struct span spans[LEDGER_SPANS];
};

enum keeper { KEPT_BY_RANK, KEPT_BY_DAEMON, KEEPER_COUNT };

static inline struct ledger *board_ledger(const struct board *board, uint32_t member,
                                          enum keeper keeper)
{
    return &board->ledgers[member * KEEPER_COUNT + keeper];
}

static inline bool board_is_traced(const struct board *board)
{
    return atomic_load_explicit(&board->header->traced, memory_order_relaxed);
}

/* Enters a call that has just succeeded. Its lane says in which ledger. */
void ledger_enter(const struct board *board, uint32_t member, const struct record *record,
                  uint64_t bytes, struct timing timing);
