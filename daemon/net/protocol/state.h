/*
 * This folder implements net.h on link.h, and this is its private header. The net owns everything
 * here, and one thread runs it.
 *
 * A *peer* is another daemon, with a link on each path that works. Together these links are one
 * *session*, which begins and ends as a whole. A *comm peer* is one net comm's view of one peer. A
 * *net op* is a transfer that the caller posted, or an *internal op* in the same shape: data or a
 * CTS that came before its transfer, or a control frame that waits to be sent.
 *
 * Eager data travels in packets, all on one path. Any other receive is divided into *fragments*,
 * one for each path that it uses. The receiver registers each fragment and announces it with a CTS
 * (clear to send). The sender answers that exactly once, with the write or with a cancel. Only that
 * answer or the end of the session makes the buffer safe again, so closing a net comm never has to
 * break a link that others share.
 *
 * Link events only move ops between lists. The caller's callbacks run later, from net_poll()
 * itself, so whatever they do finds this state consistent.
 */
#pragma once

#include "base/hash_table.h"
#include "daemon/net/protocol/wire.h"
#include "daemon/net/rails/locality.h"
#include "daemon/net/rails/rails.h"
#include "daemon/net/random.h"

#define INTERNAL_OP_CLASSES 5
#define LOSS_WHY_BYTES 400

struct net_limits {
    uint64_t connect_time;  /* to make a link */
    uint64_t spare_time;    /* for the fast paths to come up, before the slow ones are tried */
    uint64_t straggle_time; /* for the other paths to come up, once one has */
    uint64_t answer_time;   /* for a peer to move any data while a closed net comm waits for it */
    uint64_t linger_time;   /* for the last data to get through a link that is ending */
    size_t held_bytes;      /* of data and CTS frames that one net comm has no transfers for */
    size_t control_frames;  /* that wait for one peer to read */
};

struct net {
    struct rails rails;
    const struct link_functions *link; /* of all rails */
    struct hwloc_topology *topology;
    int fd; /* an epoll set of the ports, if there are several */
    struct node_profile profile;
    struct net_address address; /* the profile, encoded */
    struct net_limits limits;
    struct random random;
    uint64_t seed; /* of all hashes, so that peers cannot aim at one bucket */
    bool closing;

    struct hash_table peers;             /* by id */
    struct hash_table comm_peers;        /* by peer and net comm id */
    struct hash_table waiting;           /* ops, by what they must meet */
    struct hash_table awaited_fragments; /* that a CTS was sent for, by immediate data */

    struct list net_comms, all_peers;
    struct list busy_peers;  /* with something to flush */
    struct list timed_peers; /* with a deadline */
    struct list losses;      /* net comms whose lost() is due */
    struct list finished;    /* ops whose done() is due */

    struct list spare_internal_ops[INTERNAL_OP_CLASSES];
    size_t spare_bytes;
    struct list spare_fragments;
};

enum peer_state {
    PEER_IDLE,
    PEER_CONNECTING,
    PEER_PAUSED, /* was told REFUSAL_BUSY; has no links */
    PEER_ACCEPTING,
    PEER_UP,
    PEER_DRAINING, /* cannot send, but may still receive */
    PEER_CUT,
};

struct path {
    struct peer *peer; /* NULL if this session has no such path */
    struct link *link;
    struct rail *rail;
    uint8_t far_rail; /* in the peer's profile */
    uint32_t megabits;
    enum net_path_state state;
    bool used; /* something relies on it, so its end is the session's */
    bool farewell_said;
    struct list writes; /* fragments that wait for room on the link */
    uint64_t bytes_written;
    char why[NET_WHY_BYTES];
};

struct peer {
    struct net *net;
    struct hash_node in_table;
    struct list in_net, in_busy, in_timed;
    enum peer_state state;
    uint64_t session;
    uint64_t deadline, path_deadline; /* UINT64_MAX for none */
    uint64_t give_up_time;
    bool was_busy;
    uint64_t refused_session;
    unsigned refusals; /* of other sessions, while this one was up */

    struct path *main; /* carries our packets; set once the session has been up */
    uint32_t link_count, path_count;
    uint32_t next_path;      /* fragments take the paths in turn */
    char why[NET_WHY_BYTES]; /* the first reason for the session to end */

    struct list comm_peers;
    struct list frames; /* ops that wait for room on the main path */
    struct list fragments;
    struct list orphans; /* ops of closed net comms that still have fragments */
    size_t control_frames;
    size_t writes_under_way;

    struct node_profile profile; /* only the id, until a net comm names this peer */
    struct path paths[NET_MAX_RAILS];
};

struct comm_peer {
    struct net_comm *net_comm;
    struct peer *peer; /* NULL for this node itself */
    struct hash_node in_table;
    struct list in_peer;
    struct list transfers, internal_ops;
    bool broken; /* nothing more will pass, though held data can still be received */
    char *why;   /* NULL without memory for it */
};

struct net_comm {
    struct net *net;
    struct list in_net, in_losses;
    uint64_t id;
    void (*lost)(void *context, uint32_t node, const char *why);
    void *context;
    bool is_lost;
    uint32_t lost_node;
    char why[LOSS_WHY_BYTES];
    size_t held_bytes;
    size_t incast_bytes; /* that it may hold beyond the net's limit */
    uint32_t node_count;
    struct comm_peer comm_peers[];
};

enum net_op_state {
    NET_OP_DETACHED, /* in no table or queue: it waits for its fragments, or the net comm's end */

    /* In net->waiting. */
    NET_OP_AWAITS_DATA,
    NET_OP_AWAITS_CTS,
    NET_OP_HELD_DATA,
    NET_OP_HELD_CTS,

    /* In peer->frames. */
    NET_OP_QUEUED_DATA,
    NET_OP_QUEUED_CTS,
    NET_OP_QUEUED_CONTROL,
};

/* Lives in a transfer's state. */
struct net_op {
    struct hash_node in_table;
    struct list in_owner; /* a comm peer's transfers or internal ops, or a peer's orphans */
    struct list in_queue;
    struct comm_peer *comm_peer; /* NULL for orphans and control frames */
    struct peer *peer;
    struct cts cts;        /* that is held; a control frame's subject is in its imm_data */
    size_t divided, moved; /* bytes that were given to fragments, and that these have delivered */
    uint32_t fragment_count;
    enum net_op_state state;
    uint8_t frame_type; /* of a control frame */
    bool delivered;
};

_Static_assert(sizeof(struct net_op) <= sizeof(((struct net_transfer *)0)->state), "an op fits");

enum fragment_state { FRAGMENT_QUEUED, FRAGMENT_WRITING, FRAGMENT_CTS_SENT };

/* A range of a transfer that goes over one path. Unless it is queued, the network may touch it. */
struct fragment {
    struct hash_node in_table;
    struct list in_peer, in_queue;
    struct net_op *op;
    struct path *path;
    enum fragment_state state;
    struct link_buffer buffer;
    struct link_target target;
    struct link_region *region;
};

static inline struct net_transfer *net_op_transfer(struct net_op *op)
{
    return CONTAINER_OF(op, struct net_transfer, state);
}

/* net_op.c */
struct net_op *net_op_init(struct net_transfer *transfer, struct peer *peer,
                           struct comm_peer *comm_peer);
void net_op_wait(struct net_op *op, enum net_op_state state);
struct net_op *net_op_find_waiting(const struct comm_peer *comm_peer, enum net_op_state state,
                                   const struct net_label *label, uint64_t bytes);
void net_op_queue(struct net_op *op, enum net_op_state state);
void net_op_detach(struct net_op *op);
void net_op_finish(struct net *net, struct net_op *op, bool delivered);

/* fragment.c */
int fragment_register(struct net_op *receive, struct path *path, size_t bytes, struct cts *cts);
bool fragment_queue(struct net_op *send, const struct cts *cts);
struct fragment *fragment_find_awaited(const struct net *net, uint64_t imm_data);
void fragment_free(struct fragment *fragment);
void fragment_settle(struct fragment *fragment, bool delivered);
void fragment_free_spares(struct net *net);

/* route.c */
void route_plan(struct peer *peer);
uint32_t route_stripe(struct peer *peer, const struct net_transfer *receive,
                      struct path *paths[NET_MAX_RAILS]);

/* path.c */
void path_init(struct path *path, struct peer *peer, struct rail *rail, uint8_t far_rail,
               uint32_t megabits);
void path_connect(struct path *path);
void path_cut(struct path *path, const char *why);
void path_mark_down(struct path *path, const char *why, uint8_t refusal);
void paths_clear(struct peer *peer);
void paths_explain(const struct peer *peer, char *text, size_t size);

/* internal_op.c */
struct net_op *internal_op_new(struct peer *peer, struct comm_peer *comm_peer, size_t data_bytes);
void internal_op_free(struct net_op *op);
void internal_op_free_spares(struct net *net);

/* net_comm.c */
struct comm_peer *comm_peer_find(const struct peer *peer, uint64_t net_comm_id);
void comm_peer_cancel_cts(struct comm_peer *comm_peer);
void comm_peer_abandon(struct comm_peer *comm_peer);
void comm_peer_fail(struct comm_peer *comm_peer, const char *why);
void comm_peer_unlink(struct comm_peer *comm_peer, const char *why);

/* peer.c */
extern const struct link_events peer_events;
struct peer *peer_get(struct net *net, uint64_t id);
void peer_release(struct peer *peer);
void peer_demand(struct peer *peer);
void peer_cut(struct peer *peer, const char *why);
void peer_mark_busy(struct peer *peer);
void peer_adopt(struct peer *peer, struct net_op *op);
void peer_note_answer(struct peer *peer, bool delivered);
void peer_expire(struct peer *peer, uint64_t now);

static inline uint64_t peer_next_deadline(const struct peer *peer)
{
    return min_u64(peer->deadline, peer->path_deadline);
}

/* outbox.c */
void outbox_control(struct peer *peer, enum frame_type type, uint64_t subject);
void outbox_flush(struct peer *peer);

/* inbox.c */
void inbox_packet(void *owner, const uint8_t *packet, size_t bytes);
void inbox_written(void *context, uint64_t imm_data);
