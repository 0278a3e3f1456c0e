/*
 * A team is the engine's side of a communicator. This is the control loop's interface to it: each
 * function posts a message, and each listener runs later on the control loop.
 */
#pragma once

#include "daemon/core/quota.h"
#include "daemon/net/net.h"
#include "plan/placement.h"
#include "plan/tuning.h"
#include "proto/shm.h"

#define SHOWN_NAME_SIZE 96

struct roster_node {
    char name[SHOWN_NAME_SIZE];
};

/* Who is in a communicator. It does not change while the team exists, so both threads read it. */
struct roster {
    uint64_t id;
    char name[SHOWN_NAME_SIZE]; /* safe to print, like the nodes' */
    uint32_t flags, weight;
    struct account *account; /* pays for its calls and their working memory */
    struct table table;
    struct placement placement;
    uint32_t self; /* this node */
    struct roster_node *nodes;
    struct net_card *cards; /* [node] */
    uint32_t *pids;         /* [rank] */
    uint64_t *owners;       /* [member]: whose regions it may name */
    struct board board;
    int doorbell;
};

static inline uint32_t roster_rank(const struct roster *roster, uint32_t member)
{
    return placement_ranks(&roster->placement, roster->self)[member];
}

static inline bool roster_is_local(const struct roster *roster, uint32_t rank)
{
    return roster->placement.node_of[rank] == roster->self;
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
void roster_describe(const struct roster *roster, uint32_t rank, char *text, size_t size);

/* Appends `allreduce #12 on "train"`, or `send #3 to rank 1 on "train"`. */
void roster_describe_call(const struct roster *roster, const struct record *call, char *text,
                          size_t size);

/* A rank has gone, after finishing so many calls on each track that it used. */
struct departure {
    uint32_t rank;
    bool died;
    size_t count;
    uint32_t *tracks;
    uint64_t *finished;
};

/* Zeroed but for the arrays, in one block for free(). NULL if memory runs out. */
struct departure *departure_new(size_t count);

struct team;

struct team_listener {
    void (*opened)(void *context);
    /* Not after team_order_failure(). `spread` says that other nodes must be told. */
    void (*failed)(void *context, const struct fault *fault, bool spread);
    void (*stalled)(void *context, uint32_t member, uint32_t track, uint64_t timeout_ms);
    /* Once after each team_order_leave(); departure is NULL if the team has failed. */
    void (*departed)(void *context, const struct departure *departure);
    void (*closed)(void *context); /* the last: the team is gone, and the roster is free */
};

/* Returns NULL if memory runs out. Otherwise opened() or failed() follows. */
struct team *team_open(const struct roster *roster, const struct team_listener *listener,
                       void *context);

void team_order_submit(struct team *team, uint32_t member, const Colld__Submit *submit);
void team_order_forget(struct team *team, uint32_t member, uint32_t gate);
void team_order_leave(struct team *team, uint32_t member, bool died);

/* Of a rank on another node. The team takes it over. */
void team_order_departure(struct team *team, struct departure *departure);

/* Only the first counts. */
void team_order_failure(struct team *team, const struct fault *fault);

/* True only once for each member, whose first time-out is enough to end the communicator. */
bool team_first_timeout(struct team *team, uint32_t member);

/* The last order. */
void team_order_close(struct team *team);
