/*
 * The state behind net.h.
 *
 * A peer is another daemon, with a link on each path that works. Together these are one session,
 * which begins and ends as a whole. A member is one channel's view of one peer. An item is a
 * transfer that the caller posted, or a note of our own in the same shape: data or a credit that
 * came before its transfer, or a control frame that waits to be sent.
 *
 * Eager data travels in packets, all on one path. Any other receive is divided into pieces, one for
 * each path that it uses. Each piece is exposed and announced by a credit, which the sender answers
 * exactly once, with the write or a decline. Only that answer or the end of the session makes the
 * buffer safe again, so closing a channel never has to break a link that others share.
 *
 * Link events only move items between lists. The caller's callbacks run later, from net_poll()
 * itself, so whatever they do finds this state consistent.
 */
#pragma once

#include "base/hash_table.h"
#include "daemon/net/protocol/wire.h"
#include "daemon/net/rails/locality.h"
#include "daemon/net/rails/rails.h"
#include "daemon/net/random.h"

#define NOTE_CLASSES 5
#define LOSS_WHY_BYTES 400

struct net_limits {
    uint64_t connect_time;  /* to make a link */
    uint64_t spare_time;    /* for the fast paths to come up, before the slow ones are tried */
    uint64_t straggle_time; /* for the other paths to come up, once one has */
    uint64_t answer_time;   /* for a peer to move any data while a closed channel waits for it */
    uint64_t linger_time;   /* for the last data to get through a link that is ending */
    size_t held_bytes;      /* of data and credits that one channel has no transfers for */
    size_t control_frames;  /* that wait for one peer to read */
};

struct net {
    struct rails rails;
    const struct link_functions *link; /* of all rails */
    struct hwloc_topology *topology;
    int fd; /* an epoll set of the ports, if there are several */
    struct card card;
    struct net_card encoded_card;
    struct net_limits limits;
    struct random random;
    uint64_t seed; /* of all hashes, so that peers cannot aim at one bucket */
    bool closing;

    struct table peers;    /* by id */
    struct table members;  /* by peer and channel id */
    struct table waiting;  /* items, by what they must meet */
    struct table credited; /* pieces, by notice */

    struct list channels, all_peers;
    struct list busy_peers;  /* with something to flush */
    struct list timed_peers; /* with a deadline */
    struct list losses;      /* channels whose lost() is due */
    struct list finished;    /* items whose done() is due */

    struct list spare_notes[NOTE_CLASSES];
    size_t spare_bytes;
    struct list spare_pieces;
};

enum peer_state {
    PEER_IDLE,
    PEER_CALLING,
    PEER_PAUSED, /* was told REFUSAL_BUSY; has no links */
    PEER_ANSWERING,
    PEER_UP,
    PEER_DRAINING, /* cannot send, but may still receive */
    PEER_CUT,
};

struct path {
    struct peer *peer; /* NULL if this session has no such path */
    struct link *link;
    struct rail *rail;
    uint8_t far_rail; /* in the peer's card */
    uint32_t megabits;
    enum net_path_state state;
    bool used; /* something relies on it, so its end is the session's */
    bool farewell_said;
    struct list writes; /* pieces that wait for room on the link */
    uint64_t bytes_written;
    char why[NET_WHY_BYTES];
};

struct peer {
    struct net *net;
    struct table_node in_table;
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
    uint32_t turn;           /* which path the next piece takes */
    char why[NET_WHY_BYTES]; /* the first reason for the session to end */

    struct list members;
    struct list frames; /* items that wait for room on the main path */
    struct list pieces;
    struct list orphans; /* items of closed channels that still have pieces */
    size_t control_frames;
    size_t writes_under_way;

    struct card card; /* only the id, until a channel names this peer */
    struct path paths[NET_MAX_RAILS];
};

struct member {
    struct net_channel *channel;
    struct peer *peer; /* NULL for this node itself */
    struct table_node in_table;
    struct list in_peer;
    struct list transfers, notes;
    bool broken; /* nothing more will pass, though held data can still be received */
    char *why;   /* NULL without memory for it */
};

struct net_channel {
    struct net *net;
    struct list in_net, in_losses;
    uint64_t id;
    void (*lost)(void *context, uint32_t node, const char *why);
    void *context;
    bool is_lost;
    uint32_t lost_node;
    char why[LOSS_WHY_BYTES];
    size_t held_bytes;
    size_t crowd_bytes; /* that it may hold beyond the net's limit */
    uint32_t node_count;
    struct member members[];
};

enum item_state {
    ITEM_LOOSE, /* in no table or queue; a transfer waits for its pieces, or the channel's end */

    /* In net->waiting. */
    ITEM_AWAITS_DATA,
    ITEM_AWAITS_CREDIT,
    ITEM_HELD_DATA,
    ITEM_HELD_CREDIT,

    /* In peer->frames. */
    ITEM_QUEUED_DATA,
    ITEM_QUEUED_CREDIT,
    ITEM_QUEUED_CONTROL,
};

/* Lives in a transfer's state. */
struct item {
    struct table_node in_table;
    struct list in_owner; /* a member's transfers or notes, or a peer's orphans */
    struct list in_queue;
    struct member *member; /* NULL for orphans and control frames */
    struct peer *peer;
    struct credit credit;  /* that is held; a control frame has its subject as the notice */
    size_t divided, moved; /* bytes that were given to pieces, and that these have delivered */
    uint32_t piece_count;
    enum item_state state;
    uint8_t frame_type; /* of a control frame */
    bool delivered;
};

_Static_assert(sizeof(struct item) <= sizeof(((struct net_transfer *)0)->state), "an item fits");

enum piece_state { PIECE_QUEUED, PIECE_WRITING, PIECE_CREDITED };

/* A range of a transfer that goes over one path. Unless it is queued, the network may touch it. */
struct piece {
    struct table_node in_table;
    struct list in_peer, in_queue;
    struct item *item;
    struct path *path;
    enum piece_state state;
    struct link_buffer buffer;
    struct link_target target;
    struct link_region *region;
};

static inline struct net_transfer *item_transfer(struct item *item)
{
    return CONTAINER_OF(item, struct net_transfer, state);
}

/* item.c */
struct item *item_init(struct net_transfer *transfer, struct peer *peer, struct member *member);
void item_wait(struct item *item, enum item_state state);
struct item *item_find_waiting(const struct member *member, enum item_state state,
                               const struct net_label *label, uint64_t bytes);
void item_queue(struct item *item, enum item_state state);
void item_loosen(struct item *item);
void item_finish(struct net *net, struct item *item, bool delivered);

/* piece.c */
int piece_expose(struct item *receive, struct path *path, size_t bytes, struct credit *credit);
bool piece_queue(struct item *send, const struct credit *credit);
struct piece *piece_find_credited(const struct net *net, uint64_t notice);
void piece_free(struct piece *piece);
void piece_settle(struct piece *piece, bool delivered);
void piece_free_spares(struct net *net);

/* route.c */
void route_plan(struct peer *peer);
uint32_t route_stripe(struct peer *peer, const struct net_transfer *receive,
                      struct path *paths[NET_MAX_RAILS]);

/* path.c */
void path_init(struct path *path, struct peer *peer, struct rail *rail, uint8_t far_rail,
               uint32_t megabits);
void path_call(struct path *path);
void path_cut(struct path *path, const char *why);
void path_mark_down(struct path *path, const char *why, uint8_t refusal);
void paths_clear(struct peer *peer);
void paths_explain(const struct peer *peer, char *text, size_t size);

/* note.c */
struct item *note_new(struct peer *peer, struct member *member, size_t data_bytes);
void note_free(struct item *item);
void note_free_spares(struct net *net);

/* channel.c */
struct member *member_find(const struct peer *peer, uint64_t channel_id);
void member_decline_credits(struct member *member);
void member_abandon(struct member *member);
void member_fail(struct member *member, const char *why);
void member_unlink(struct member *member, const char *why);

/* peer.c */
extern const struct link_events peer_events;
struct peer *peer_get(struct net *net, uint64_t id);
void peer_release(struct peer *peer);
void peer_demand(struct peer *peer);
void peer_cut(struct peer *peer, const char *why);
void peer_mark_busy(struct peer *peer);
void peer_adopt(struct peer *peer, struct item *item);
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
void inbox_written(void *context, uint64_t notice);
