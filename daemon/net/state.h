/*
 * The state behind net.h.
 *
 * A peer is another daemon, with at most one link. A member is one channel's view of one peer. An
 * item is a transfer that the caller posted, or a note of our own in the same shape: data or a
 * credit that came before its transfer, or a control frame that waits to be sent.
 *
 * Eager data travels in packets. Any other receive exposes its buffer and sends a credit, which the
 * sender answers exactly once, with the write or a decline. Only that answer or the end of the link
 * makes the buffer safe again, so closing a channel never has to break a link that others share.
 *
 * Link events only move items between lists. The caller's callbacks run later, from net_poll()
 * itself, so whatever they do finds this state consistent.
 */
#pragma once

#include "daemon/net/link.h"
#include "daemon/net/net.h"
#include "daemon/net/random.h"
#include "daemon/net/table.h"
#include "daemon/net/wire.h"

#define NOTE_CLASSES 5

struct net_limits {
    uint64_t connect_time; /* to make a link */
    uint64_t answer_time;  /* for a peer to move any data while a closed channel waits for it */
    uint64_t linger_time;  /* for the last data to get through a link that is ending */
    size_t held_bytes;     /* of data and credits that one channel has no transfers for */
    size_t control_frames; /* that wait for one peer to read */
};

struct net {
    struct link_port *port;
    const struct link_functions *link;
    struct card card;
    struct net_card encoded_card;
    struct net_limits limits;
    struct random random;
    uint64_t seed; /* of all hashes, so that peers cannot aim at one bucket */
    bool closing;

    struct table peers;    /* by id */
    struct table members;  /* by peer and channel id */
    struct table waiting;  /* items, by what they must meet */
    struct table credited; /* items, by notice */

    struct list channels, all_peers;
    struct list busy_peers;  /* with something to flush */
    struct list timed_peers; /* with a deadline */
    struct list losses;      /* channels whose lost() is due */
    struct list finished;    /* items whose done() is due */

    struct list spare_notes[NOTE_CLASSES];
    size_t spare_bytes;
};

enum peer_state {
    PEER_IDLE,
    PEER_CALLING,
    PEER_PAUSED, /* was told REFUSAL_BUSY; has no link */
    PEER_ANSWERING,
    PEER_UP,
    PEER_DRAINING, /* cannot send, but may still receive */
    PEER_CUT,
};

struct peer {
    struct net *net;
    struct table_node in_table;
    struct list in_net, in_busy, in_timed;
    struct card card; /* only the id, until a channel names this peer */
    enum peer_state state;
    struct link *link;
    bool was_up;
    uint64_t deadline, give_up_time;

    struct list members;
    struct list frames, writes; /* items that wait for room on the link */
    struct list orphans;        /* items of closed channels that the network may still touch */
    size_t control_frames;
    size_t writes_under_way;
    bool farewell_due;
};

struct member {
    struct net_channel *channel;
    struct peer *peer; /* NULL for this node itself */
    struct table_node in_table;
    struct list in_peer;
    struct list transfers, notes;
    bool broken; /* nothing more will pass, though held data can still be received */
    char why[LINK_WHY_BYTES];
};

struct net_channel {
    struct net *net;
    struct list in_net, in_losses;
    uint64_t id;
    void (*lost)(void *context, uint32_t node, const char *why);
    void *context;
    bool is_lost;
    uint32_t lost_node;
    char why[LINK_WHY_BYTES];
    size_t held_bytes;
    uint32_t node_count;
    struct member members[];
};

enum item_state {
    ITEM_LOOSE, /* in no table or queue; a transfer that stays so waits for the channel's end */

    /* In net->waiting. */
    ITEM_AWAITS_DATA,
    ITEM_AWAITS_CREDIT,
    ITEM_HELD_DATA,
    ITEM_HELD_CREDIT,

    /* In peer->frames or peer->writes. */
    ITEM_QUEUED_DATA,
    ITEM_QUEUED_CREDIT,
    ITEM_QUEUED_CONTROL,
    ITEM_QUEUED_WRITE,

    /* The network may touch the data. */
    ITEM_CREDITED, /* in net->credited */
    ITEM_WRITING,
};

/* Lives in a transfer's state. */
struct item {
    struct table_node in_table;
    struct list in_owner; /* a member's transfers or notes, or a peer's orphans */
    struct list in_queue;
    struct member *member; /* NULL for orphans and control frames */
    struct peer *peer;
    struct link_target target;
    struct link_region *region;
    uint64_t channel_id; /* of a control frame */
    enum item_state state;
    uint8_t frame_type; /* of a control frame */
    bool delivered;
};

_Static_assert(sizeof(struct item) <= sizeof(((struct net_transfer *)0)->state), "an item fits");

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
int item_credit(struct item *item);
struct item *item_find_credited(const struct net *net, uint64_t notice);
void item_loosen(struct item *item);
void item_finish(struct net *net, struct item *item, bool delivered);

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
void peer_settle(struct peer *peer, struct item *item, bool delivered);
void peer_expire(struct peer *peer);

/* outbox.c */
void outbox_control(struct peer *peer, enum frame_type type, uint64_t subject);
void outbox_flush(struct peer *peer);

/* inbox.c */
void inbox_packet(void *owner, const uint8_t *packet, size_t bytes);
void inbox_written(void *context, uint64_t notice);
