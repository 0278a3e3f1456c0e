/*
 * This folder implements net.h on link.h, and this is its private header.
 *
 * An *op* is a send or a receive, something that came before its op and is *held*, or a control
 * frame that waits to leave. Each *member* has a table in which its ops meet what other nodes say,
 * on whichever rail that arrives. So the two ends need not agree on a route.
 *
 * An eager chunk travels at once, in a packet, if the sender has *credit* for the memory that
 * holding it would cost. For any other, the receiver picks a path and sends a CTS (clear to send)
 * on it, which gives the chunk a number. The sender answers on that path, exactly once: with a
 * write, with the data in pieces, or with a cancel. It keeps the chunk until a DONE frame comes. A
 * sender without credit, or whose CTS is slow to come, announces its chunk with an RTS. So a
 * mismatch is found even if both ends wait. A sealed path (seal.h) carries no writes. resend.c says
 * what happens when a link ends.
 *
 * A *peer* is another daemon, and a *comm peer* one net comm's view of it.
 *
 * A progress thread owns its rail's paths and the ops on them, and other threads *hand* it ops. A
 * member's lock guards its table. The net's lock guards the peers and the making and ending of
 * paths; it is taken before a member's, and no chunk needs it once a path is up.
 */
#pragma once

#include "base/hash_table.h"
#include "daemon/net/protocol/handoff.h"
#include "daemon/net/protocol/seal.h"
#include "daemon/net/rails/locality.h"
#include "daemon/net/rails/rails.h"
#include "daemon/net/random.h"

#define NEVER UINT64_MAX
#define LOSS_WHY_BYTES 400
#define OWN_LINE _Alignas(64)

struct net_limits {
    _Atomic uint64_t connect_time; /* to make a link, at first or after an outage */
    _Atomic uint64_t silence_time; /* for any sign of life on one */
    uint64_t spare_time;  /* for the fast paths to come up, before the slow ones are tried */
    uint64_t revive_time; /* for the other side to link a rail, before this one tries */
    uint64_t idle_pause;  /* between calls on a path that no job needs, or that never worked */
    uint64_t watch_time;  /* between looks at a link that has something under way */
    uint64_t sample_time; /* of sending, over which a link's speed is taken */
    uint64_t linger_time; /* for the last data to get through a link that is ending */
    uint64_t eager_bytes; /* that one net comm holds for all other nodes; alike on all */
};

struct progress_thread {
    struct handoff handoff;
    _Atomic bool paths_changed; /* one of them has a new deadline */
    _Atomic bool must_probe;    /* see watch.c */
    _Atomic uint64_t faults;    /* links that have ended unasked */
    struct list paths;          /* that are live; under the net's lock */

    OWN_LINE struct net *net;
    struct rail *rail;
    pthread_t thread;
    bool started, stopping;
    struct message stop;
    int doorbells; /* an epoll set */

    struct hash_table net_comms; /* the views that it has attached, by id */
    struct hash_table links;     /* its paths that have one, by its name */
    struct hash_table awaited;   /* receives whose CTS it has sent, by number */
    uint32_t last_number;
    struct list awake;         /* the members whose queues it polls */
    struct list busy, lazy;    /* paths with something to send now, and when there is time */
    struct list open, watched; /* paths that are up; see watch.c */
    uint64_t next_deadline, next_watch;
    uint64_t now, lazy_since, last_tick, last_doorbells;
    uint32_t parked, polling; /* members that sleep; that wanted polling in the last pass */
};

struct net {
    struct rails rails;
    const struct link_functions *link; /* of all rails */
    struct hwloc_topology *topology;
    struct node_profile profile;
    struct net_address address; /* the profile, encoded */
    struct net_limits limits;
    void (*note)(const char *text);
    uint64_t seed; /* of all hashes, so that nobody can aim at one bucket */
    struct handoff to_owner;
    struct list open_comms; /* the owner's */
    struct list pools;      /* see pool.c */

    pthread_mutex_t lock;
    bool closing;
    struct hash_table peers, net_comms; /* by id */
    struct net_faulty_path faulty_paths[NET_MAX_FAULTY_PATHS];
    uint32_t faulty_path_count;

    struct progress_thread threads[NET_MAX_RAILS];
};

struct net_pool {
    struct net *net; /* NULL once that has closed */
    struct list in_net;
    struct net_buffer buffer;
    _Atomic bool exposed; /* to a write that nothing can stop */
    _Atomic bool stuck;   /* the provider keeps a write from it, so it stays registered */
    bool destroyed;
    struct pool_rail {
        struct fid_mr *region;
        void *descriptor;
        uint64_t address, key; /* for remote writes to its start */
    } rails[NET_MAX_RAILS];
};

/* The packets of a link that is up. The counts wrap around. */
struct flow {
    uint32_t sent, last_with_frames, acknowledged; /* ours */
    uint32_t received;
    bool owes_acknowledgement, acknowledges_now, farewell_said;
    bool has_heard, may_have_orphans; /* since the last look; of closed net comms */
    uint64_t silent_time;
    unsigned lazy_frames; /* since the last packet */
};

/* How fast a link that is up has sent; see pace.c. */
struct pace {
    struct sample {
        uint64_t bytes, time;
    } sample, last;
    uint64_t since; /* from when the time counts for the next chunk */
    uint64_t rest, rest_end;
    unsigned slow_samples;
};

/* What the other side has said of a link, on another. */
struct far_end {
    bool has_ended;
    bool has_count; /* or else it does not know the link */
    uint32_t received;
};

struct path {
    /* Constant. */
    struct peer *peer;
    struct progress_thread *thread;
    uint8_t far_rail; /* in the peer's profile */
    bool incoming;
    bool is_worthy; /* of use beside the others, and so no spare */
    uint32_t megabits;

    /* Under the net's lock. A path that is not live is only a record of how it fared. */
    struct list in_peer, in_thread;
    bool live, sealed;
    bool has_worked; /* so it is tried again whenever it fails */
    bool is_idle;    /* it pauses for long, since no job needed it */
    bool is_resting; /* only its thread writes this */
    enum net_path_state state;
    uint64_t name;     /* of its link; only its thread writes this */
    uint64_t deadline; /* without a link, to connect; with one, to cut it */
    uint64_t pause;    /* before the next attempt */
    unsigned refusals; /* in a row, other than as busy */
    struct far_end far_end;
    char why[NET_WHY_BYTES];

    /* Its thread's. */
    struct link *link;
    bool has_greeted, is_cut, is_lazy;
    struct hash_node in_links;
    struct list in_open, in_busy, in_watched;
    struct list frames;   /* ops that wait for room in a packet */
    struct list retained; /* frames whose packet has not been acknowledged */
    struct list bulk;     /* sends that have their CTS */
    struct list unacked;  /* sends that are under way */
    struct list awaited;  /* receives whose CTS has left */
    struct list shares;   /* see share.c */
    struct net_sharer last_sharer;
    uint64_t rivals_until;
    struct flow flow;
    struct pace pace;
    struct seal seal;
    _Atomic uint64_t bytes_written;
};

struct peer {
    _Atomic uint32_t usable;             /* as bits: the rails whose paths are worth using */
    struct path *by_rail[NET_MAX_RAILS]; /* one that is up; only that rail's thread writes it */
    struct measured {
        _Atomic uint64_t speed, time; /* in bytes a millisecond, and when that was found */
    } measured[NET_MAX_RAILS];

    /* Under the net's lock. */
    struct net *net;
    struct hash_node in_table;
    struct list comm_peers, paths, remnants;
    struct list parked; /* ops that wait for any path */
    uint32_t live_paths;
    uint64_t give_up_time;
    bool is_calling;             /* it has no link, and tries until that time */
    bool recovering;             /* it had a link, and has none now */
    bool departed;               /* it has said farewell */
    char why[NET_WHY_BYTES];     /* the last link ended */
    struct node_profile profile; /* only the id, until a net comm names this peer */
};

struct comm_peer {
    struct net_comm *net_comm;
    struct peer *peer; /* NULL for this node itself */
    struct list in_peer;
    _Atomic bool broken;     /* nothing more will pass, though held data can still be received */
    char *why;               /* under the net's lock; NULL without memory for it */
    _Atomic int64_t credit;  /* that we may spend on eager data */
    _Atomic uint32_t repaid; /* of its credit, and not yet reported */
};

struct member_state {
    /* Constant. */
    OWN_LINE struct net_comm *net_comm;
    struct net_member *shown;
    struct progress_thread *home; /* which reads its queues */
    uint32_t index, rails;        /* the latter as bits: where its chunks should arrive */

    /* Its home thread's. */
    struct list in_awake;
    uint32_t accepted[NET_QUEUE_KINDS];
    uint32_t paid_ops; /* how many it may have before it is charged again */
    unsigned idle_ticks;
    bool is_served, is_in_burst;
    uint64_t last_eager_call;

    OWN_LINE pthread_mutex_t lock;
    struct hash_table table; /* ops, by label */
    struct list unannounced; /* sends in it, for which no RTS has left */
    bool closed;
    uint64_t held_bytes, paid_bytes; /* of the ops in it that are held */
    _Atomic uint32_t holds;          /* one for each op that names it, and one until it is closed */
};

/* A net comm, as one progress thread knows it. */
struct comm_view {
    struct net_comm *net_comm;
    struct progress_thread *thread;
    struct hash_node in_thread;
    bool attached;
    struct message serve, detach;
};

struct net_comm {
    struct net *net;
    struct net_comm_options options;
    struct hash_node in_table;
    struct list in_open;
    uint32_t window; /* each node's credit */
    struct comm_peer *comm_peers;
    struct member_state *members;

    _Atomic bool closing, failed;
    _Atomic uint32_t attached; /* threads; the last to detach lets go of the members */
    _Atomic uint32_t holds;    /* by members */
    struct net_fault fault;
    struct message report, release;

    _Atomic uint32_t turn;                 /* equally loaded rails are taken in turn */
    _Atomic uint32_t loads[NET_MAX_RAILS]; /* the chunks that its members await on each */
    struct comm_view views[];
};

enum op_kind {
    OP_SEND = 1 << 0,
    OP_RECEIVE = 1 << 1,
    OP_CONTROL = 1 << 2,
    OP_HELD_DATA = 1 << 3,
    OP_HELD_RTS = 1 << 4,
    OP_HELD_CTS = 1 << 5,
    OP_HELD_DONE = 1 << 6, /* that was resent, and came before its send was put back */
    OP_TOMBSTONE = 1 << 7, /* of a receive whose data overtook its RTS */
};

struct op {
    struct message message; /* whose node also keeps it on any other list */
    enum op_kind kind;
    struct member_state *member; /* NULL if it is held, or a control frame for one link */
    struct net_chunk chunk;
    struct progress_thread *thread; /* that it is handed to, or that its CTS came to */
    struct path *path;              /* while it is on one */
    uint64_t link;                  /* the name of the link that its CTS came on */
    struct cts cts;

    /* Under the member's lock. */
    struct hash_node in_table;
    bool listed;    /* in the table */
    bool cleared;   /* a receive that some thread sends a CTS for, and so owns */
    bool announced; /* its RTS has left, or has come */

    /* A send or a receive. */
    uint8_t *data;
    struct net_pool *pool;
    struct net_transfer *transfer; /* or else */
    _Atomic uint32_t *counter;
    struct hash_node in_awaited;
    uint32_t moved;               /* bytes, in pieces */
    _Atomic uint32_t *load;       /* counts it until it is over: its rail's load, or its remnant */
    bool has_cts, writing, acked; /* of a send */
    bool is_in_series;            /* see NET_IN_SERIES */
    bool is_exposed;              /* a receive: to a write on a link that has ended */

    /* A control frame. */
    uint8_t frame_type;
    uint32_t number, amount;
    uint32_t packet; /* that it went in */
    uint64_t net_comm_id;

    uint8_t held_data[];
};

#define op_for_each(item, head) list_for_each(struct op, item, head, message.node)

static inline struct comm_peer *comm_peer_of_rank(const struct net_comm *net_comm, uint32_t rank)
{
    return &net_comm->comm_peers[net_comm->options.node_of[rank]];
}

/* Of an op that names a member. */
static inline struct comm_peer *op_comm_peer(const struct op *op)
{
    const struct net_label *label = &op->chunk.label;
    return comm_peer_of_rank(op->member->net_comm, label->sender == op->member->shown->rank
                                                       ? label->receiver
                                                       : label->sender);
}

static inline bool op_is_orphan(const struct op *op)
{
    return op->member && atomic_load_explicit(&op->member->net_comm->closing, memory_order_relaxed);
}

static inline bool label_equal(const struct net_label *a, const struct net_label *b)
{
    return a->seq == b->seq && a->round == b->round && a->tag == b->tag && a->sender == b->sender &&
           a->receiver == b->receiver && a->is_transfer == b->is_transfer;
}

static inline bool path_is_up(const struct path *path)
{
    return !list_empty(&path->in_open);
}

static inline uint32_t thread_bit(const struct progress_thread *thread)
{
    return 1U << thread->rail->index;
}

/* op.c */
struct op *op_new(enum op_kind kind, struct member_state *member, const struct net_chunk *chunk,
                  size_t held_bytes);
struct op *op_new_control(enum frame_type type, uint32_t number);
void op_finish(struct op *op, bool delivered);
void op_abandon(struct op *op, const char *why);
void op_hand(struct op *op, struct progress_thread *thread);
void op_dispatch(struct op *op, struct progress_thread *self);
void transfer_finish(struct net *net, struct net_transfer *transfer, bool delivered);

/* match.c */
void match_post(struct op *op, struct progress_thread *self);
void match_frame(struct member_state *member, struct path *path, const struct frame *frame);
void match_retire(struct op *receive, bool was_announced);
void match_put_back(struct op *send, struct progress_thread *self);
void match_announce(struct member_state *member);
void match_revoke(struct member_state *member, uint64_t link);
bool match_waits_for(struct member_state *member, const struct comm_peer *comm_peer);
void match_close(struct member_state *member);

/* member.c */
void member_fail(struct member_state *member, coll_status status, const char *format, ...)
    PRINTF_LIKE(3);
void member_release(struct member_state *member);
void member_wake(struct member_state *member);
bool member_park(struct member_state *member);
unsigned member_serve(struct member_state *member);
bool member_charge(struct member_state *member, enum net_cost cost, uint64_t bytes,
                   struct error *err);

/* net_comm.c */
struct net_comm *net_comm_find(struct progress_thread *thread, uint64_t id);
void net_comm_fail(struct net_comm *net_comm, const struct net_fault *fault);
void net_comm_release(struct net_comm *net_comm);

/* peer.c; all but the first four need the net's lock */
void comm_peer_need_link(struct comm_peer *comm_peer);
bool comm_peer_park(struct comm_peer *comm_peer, struct op *op);
void comm_peer_lose(struct comm_peer *comm_peer, const char *why);
coll_status peer_check(const struct net *net, const struct node_profile *profile, const char *other,
                       const char *self, struct error *err);
struct peer *peer_get(struct net *net, uint64_t id);
void peer_release(struct peer *peer);
void peer_park(struct peer *peer, struct op *op);
void peer_unpark(struct path *path);
void peer_demand(struct peer *peer);
void peer_complete(struct peer *peer);
bool peer_has_twin(const struct path *path);
void peer_try_spares(struct peer *peer);
bool peer_needs_path(const struct path *path);
bool peer_admits(struct peer *peer);
void peer_note_up(struct path *path);
void peer_note_ended(struct path *path, const char *why);
void peer_note_down(struct path *path, const char *why, uint8_t refusal);

/* path.c */
extern const struct link_events path_events;
struct path *path_new(struct peer *peer, struct progress_thread *thread, uint8_t far_rail,
                      uint32_t megabits);
void path_schedule(struct path *path, uint64_t deadline);
void path_retire(struct path *path);
void path_cut(struct path *path, const char *why);
void path_greet(struct path *path, const uint8_t *greeting, size_t bytes);
struct path *path_find(const struct progress_thread *thread, uint64_t link);
void paths_attend(struct progress_thread *thread);

/* report.c */
void path_note(const struct path *path, const char *what, const char *why);
void path_count_fault(const struct path *path);
void paths_explain(const struct peer *peer, char *text, size_t size);

/* forsake.c */
void paths_forsake(struct progress_thread *thread, const struct net_comm *net_comm);

/* resend.c */
bool resend_copies_first(const struct path *path, const struct op *op);
struct op *resend_copy(struct op *op);
void resend_retain(struct path *path, struct op *op);
void resend_acknowledge(struct path *path, uint32_t packets);
void resend_chunks(struct path *path);
void resend_stuck(void *cookie, const char *error);
void resend_frames(struct path *path);
void resend_note_ended(struct peer *peer, const struct frame *frame);
bool resend_is_pending(const struct peer *peer);
void resend_give_up(struct peer *peer, const char *why);

/* share.c */
void shares_note(struct path *path, struct op *op, bool is_bulk); /* one that was just queued */
bool shares_admit(struct path *path);   /* returns whether the path's lists have got more */
void shares_release(struct path *path); /* puts all that waits on those lists */
void shares_gather(struct path *path);  /* takes it back, if there are rivals */

/* watch.c */
void watch_start(struct path *path);
void watch_probe(struct progress_thread *thread);
void watch_tick(struct progress_thread *thread);

/* pace.c */
void pace_note_start(struct path *path); /* before a send joins its bulk */
void pace_note_done(struct path *path, size_t bytes);
void pace_rest(struct path *path, uint64_t time);
bool pace_keeps_resting(struct path *path);

/* route.c */
uint32_t route_with_streams(const struct rails *rails, uint32_t some);
void route_release(struct op *op);
void route_plan(struct peer *peer);
uint32_t route_usable(const struct peer *peer);
void route_share(struct net_comm *net_comm);
struct progress_thread *route_choose(struct op *op, uint32_t usable, struct progress_thread *self);

/* transmit.c */
void transmit_queue(struct path *path, struct op *op);
void transmit_control(struct path *path, enum frame_type type, uint32_t number);
void transmit_mark_busy(struct path *path);
bool transmit_flush(struct progress_thread *thread);
void transmit_hurry(struct progress_thread *thread);
void transmit_wrote(void *cookie, const char *error);
bool transmit_done(struct path *path, const struct frame *frame);
void transmit_acknowledge(struct path *path);

/* arrival.c */
void arrival_packet(void *context, void *owner, uint8_t *packet, size_t bytes);
bool arrival_locate(void *owner, uint32_t imm_data, struct iovec *target);
void arrival_written(void *context, uint32_t imm_data);
void arrival_await(struct path *path, struct op *receive);
void arrival_forget(struct op *receive);

/* pool.c */
void pools_deregister(struct net *net);

/* progress.c */
bool progress_init(struct progress_thread *thread, struct net *net, struct rail *rail);
int progress_start(struct progress_thread *thread);
void progress_ask_to_stop(struct progress_thread *thread);
void progress_join(struct progress_thread *thread);
void progress_clear(struct progress_thread *thread);
