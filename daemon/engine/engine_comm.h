/*
 * An engine comm is the engine's side of a communicator. This is the control loop's interface to
 * it: each function posts a message, and each listener runs later on the control loop.
 */
#pragma once

#include "daemon/core/quota.h"
#include "daemon/net/net.h"
#include "plan/placement.h"
#include "plan/tuning.h"
#include "proto/limits.h"
#include "proto/shm.h"

struct rank_map_node {
    char name[SHOWN_NAME_SIZE];
};

/* Who is in a communicator. It does not change while the engine comm exists, so both threads read
 * it. */
struct rank_map {
    uint64_t id;
    char name[SHOWN_NAME_SIZE]; /* safe to print, like the nodes' */
    uint32_t flags, weight;
    struct account *account; /* pays for its calls and their working memory */
    struct tuning tuning;
    struct placement placement;
    uint32_t self; /* this node */
    struct rank_map_node *nodes;
    struct net_address *net_addresses; /* [node] */
    uint32_t *pids;                    /* [rank] */
    uint64_t *owners;                  /* [member]: whose regions it may name */
    struct shm shm;
    int doorbell;
};

static inline uint32_t rank_map_rank(const struct rank_map *rank_map, uint32_t member)
{
    return placement_ranks(&rank_map->placement, rank_map->self)[member];
}

static inline bool rank_map_is_local(const struct rank_map *rank_map, uint32_t rank)
{
    return rank_map->placement.node_of[rank] == rank_map->self;
}

/*
 * One slot of a round of the daemon lane, over all of a buffer's blocks. Nodes must agree on it.
 * Across nodes it grows with the ranks, or a large job's transfers would be tiny.
 */
static inline uint64_t round_bytes(const struct placement *placement)
{
    uint64_t wanted = placement->node_count > 1 ? 64 * KIB * placement->size : 0;
    return power_of_two_floor(min_u64(max_u64(wanted, MIB), 16 * MIB));
}

/* Appends "rank 3 (node b, pid 4711)". */
void rank_map_describe(const struct rank_map *rank_map, uint32_t rank, char *text, size_t size);

/* Appends `allreduce #12 on "train"`, or `send #3 to rank 1 on "train"`. */
void rank_map_describe_call(const struct rank_map *rank_map, const struct call_record *call,
                            char *text, size_t size);

/* A rank has gone, after finishing so many calls on each op queue that it used. */
struct leave_event {
    uint32_t rank;
    bool died;
    size_t count;
    uint32_t *op_queues;
    uint64_t *finished;
};

/* Zeroed but for the arrays, in one block for free(). NULL if memory runs out. */
struct leave_event *leave_event_new(size_t count);

struct engine_comm;

struct engine_comm_listener {
    void (*opened)(void *context);
    /* Not after engine_comm_post_failure(). `spread` says that other nodes must be told. */
    void (*failed)(void *context, const struct error *err, bool spread);
    void (*stalled)(void *context, uint32_t member, uint32_t op_queue, uint64_t timeout_ms);
    /* Once after each engine_comm_post_leave(); departure is NULL if the engine comm has failed. */
    void (*left)(void *context, const struct leave_event *event);
    void (*closed)(void *context); /* the last: the engine comm is gone, and the rank map is free */
};

/* Returns NULL if memory runs out. Otherwise opened() or failed() follows. */
struct engine_comm *engine_comm_open(const struct rank_map *rank_map,
                                     const struct engine_comm_listener *listener, void *context);

void engine_comm_post_submit(struct engine_comm *comm, uint32_t member,
                             const Colld__Submit *submit);
void engine_comm_post_forget(struct engine_comm *comm, uint32_t member, uint32_t sync_point);
void engine_comm_post_leave(struct engine_comm *comm, uint32_t member, bool died);

/* Of a rank on another node. The engine comm takes it over. */
void engine_comm_post_leave_event(struct engine_comm *comm, struct leave_event *event);

/* Only the first counts. */
void engine_comm_post_failure(struct engine_comm *comm, const struct error *err);

/* True only once for each member, whose first time-out is enough to end the communicator. */
bool engine_comm_first_timeout(struct engine_comm *comm, uint32_t member);

/* The last order. */
void engine_comm_post_close(struct engine_comm *comm);
