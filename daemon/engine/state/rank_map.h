/*
 * A rank map says who is in a communicator, and where. The control loop fills it in and owns it. It
 * does not change while its engine comm exists, but for the owners, so both threads read it.
 */
#pragma once

#include "base/text.h"
#include "daemon/core/quota.h"
#include "daemon/net/net.h"
#include "plan/node/node.h"
#include "proto/limits.h"
#include "proto/shm.h"

struct rank_map_node {
    char name[SHOWN_NAME_SIZE];
};

struct rank_map {
    uint64_t id;
    char name[SHOWN_NAME_SIZE]; /* or its description; safe to print, like the nodes' */
    uint32_t flags, weight;
    bool no_peer_access;     /* by the wish of any rank on this node */
    struct account *account; /* pays for its calls and their working memory */
    struct tuning tuning;
    struct placement placement;
    uint32_t self; /* this node */
    struct rank_map_node *nodes;
    struct net_address *net_addresses; /* [node] */
    uint32_t *pids;                    /* [rank] */
    uint32_t *global_ranks;            /* [rank], or NULL; see base/text.h */
    /* [member]: whose regions it may name. It is 0 until a member has reattached. */
    _Atomic uint64_t *owners;
    struct shm shm;
    int doorbell; /* the eventfd by which ranks wake the engine */

    /* Across nodes. The control loop adds the members' pools later. */
    struct net_member *net_members; /* [member] */
    int net_doorbell;               /* wakes the progress threads */
};

static inline uint32_t rank_map_rank(const struct rank_map *rank_map, uint32_t member)
{
    return placement_ranks(&rank_map->placement, rank_map->self)[member];
}

static inline bool rank_map_is_local(const struct rank_map *rank_map, uint32_t rank)
{
    return rank_map->placement.node_of[rank] == rank_map->self;
}

/* Appends "rank 3 (node b, pid 4711)". */
void rank_map_describe(const struct rank_map *rank_map, uint32_t rank, char *text, size_t size);

/* A rank may have written the signature, so a root that is out of range stays as it is. */
uint32_t rank_map_global_root(const struct rank_map *rank_map, const struct signature *signature);

/* Appends `allreduce #12 on "train"`, or `send #3 to rank 1 on "train"`. */
void rank_map_describe_call(const struct rank_map *rank_map, const struct call_record *call,
                            char *text, size_t size);

/*
 * The verdict on a rank's call that differs from a peer's. With private counts, the two counts are
 * those of the block that the peer sends the rank.
 */
void rank_map_mismatch(const struct rank_map *rank_map, const struct call_record *call,
                       uint32_t rank, const struct signature *theirs, uint32_t peer,
                       struct error *err);
