/*
 * The switch points: the sizes at which one algorithm or lane gives way to another. All ranks of a
 * communicator use the tuning that its coordinator chose. Results do not depend on it.
 */
#pragma once

#include "proto/collective/collective.h"

/* Enumerator, setting, and default in bytes. The order is part of the protocols. */
#define SWITCH_POINTS(X)                                                                           \
    X(LARGE_REDUCE, large_reduce, 32 * KIB)                                                        \
    X(LARGE_BROADCAST, large_broadcast, 64 * KIB)                                                  \
    X(LARGE_EXCHANGE, large_exchange, 2 * KIB)                                                     \
    X(LARGE_POST, large_post, 33 * KIB)                                                            \
    X(LARGE_OUTPUT, large_output, 8 * MIB)                                                         \
    X(DAEMON_LANE_HOST, daemon_lane_host, SWITCH_NEVER)                                            \
    X(DAEMON_LANE_GPU, daemon_lane_gpu, 5 * MIB)                                                   \
    X(SINGLE_COPY, single_copy, 32 * KIB)

#define SWITCH_NEVER ((uint64_t)1 << 50)

#define SWITCH_ENUMERATOR(constant, name, fallback) SWITCH_##constant,
enum switch_point { SWITCH_POINTS(SWITCH_ENUMERATOR) SWITCH_COUNT };

/* A point that is 0 is not set; see tuning_complete(). */
struct tuning {
    uint64_t from[SWITCH_COUNT];
};

extern const struct tuning default_tuning;
extern const char *const switch_names[SWITCH_COUNT];

/* Sets the points that are 0 to those of the list, which may have any length. */
void tuning_complete(struct tuning *tuning, const uint64_t *from, size_t count);

/* Takes "name=bytes", with commas between. */
coll_status tuning_parse(struct tuning *tuning, const char *text, struct error *err);

/* A call, as far as switch points care. */
struct call_size {
    enum collective collective;
    uint32_t ranks, nodes;
    uint64_t block_bytes;
};

/* The point that chooses the algorithm between nodes. */
enum switch_point switch_between_nodes(enum collective collective);

/* What the point is compared with. */
uint64_t switch_measure(enum switch_point point, const struct call_size *call);

static inline bool tuning_switches(const struct tuning *tuning, enum switch_point point,
                                   const struct call_size *call)
{
    return switch_measure(point, call) >= tuning->from[point];
}
