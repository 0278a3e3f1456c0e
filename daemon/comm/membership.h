/*
 * One rank's place in a communicator, from its Join until it leaves or its session ends. It first
 * waits in a rendezvous at the coordinator, is bound to a communicator when that forms, and has
 * joined once that starts. A shrink gives the rank a second membership, in the new communicator.
 * The session owns it, on the control loop.
 */
#pragma once

#include "daemon/comm/coord_conn.h"
#include "daemon/comm/labels.h"
#include "daemon/comm/notes.h"
#include "daemon/session/session.h"
#include "gpu/gpu.h"
#include "plan/tuning.h"

/* What a membership needs until its Join is answered. */
struct membership_join {
    uint64_t rpc_id;
    uv_timer_t timer;
    uint64_t deadline; /* by the loop's clock */

    /* These go into the JoinRequest, and proto/peer.proto explains them. */
    char token[MAX_NAME_BYTES + 1];
    uint32_t identity, vacancies;
    uint64_t launch, together, part_of;
    struct tuning tuning;
    bool spare;
    Colld__Repair *repair; /* or NULL */

    bool takes_any_rank;        /* the coordinator chooses its rank and size */
    uint64_t parent;            /* the handle that it splits or grows from, or 0 */
    struct error *parent_error; /* once that has failed */

    struct coord_conn *coord_conn; /* until the communicator has formed */
    struct list of_coord_conn;
    bool sent, withdrawn;

    /* For moving to another process of the daemon (daemon/upgrade/migration.h). */
    ProtobufCBinaryData request; /* the client's Join, packed; or none */
    struct join_hold {
        bool is_on; /* so it is not sent, or not again */
        uint64_t since, serial;
    } hold;

    /* For a restricted client (egress.h): the coordinator, until a colld has answered there. */
    char *unreached;
};

/* What it needs besides, if that Join is a shrink. */
struct membership_shrink {
    struct membership *from; /* the rank's old membership; NULL unless the shrink is under way */
    uint32_t *exclude;
    size_t exclude_count;
    bool allow_minority;
    bool impatient; /* its time is up, so the shrink is to go ahead with the ranks that it has */
};

struct membership {
    uint64_t handle; /* the client's name for it, and its join id at the coordinator */
    struct session *session;
    struct list of_session;
    struct network_hold network_hold;
    struct charge charge;

    char name[MAX_NAME_BYTES + 1];
    struct labels labels;
    uint32_t rank, size, flags, weight;
    uint64_t timeout_ms;
    bool direct; /* it may use the direct lane */
    bool no_peer_access;
    bool has_gpu;
    uint8_t gpu[GPU_UUID_BYTES];
    uint32_t gpu_vendor;
    char gpu_pci_address[NET_PCI_BYTES];
    bool is_derived; /* it had an origin under an earlier daemon */
    uint64_t origin; /* the handle that it shrinks or grows from, or 0 */
    /* Of the communicators that this one descends from, the last that had failed by then; or 0. */
    uint64_t fallback;           /* a handle */
    bool is_parent, is_fallback; /* another has named it so; this only saves searches */
    struct member_notes notes;

    struct membership_join join;
    struct membership_shrink shrink;

    /* From when its communicator has formed. */
    struct communicator *communicator;
    uint32_t member;
    bool joined;                     /* the communicator has started, and the Join is answered */
    struct membership *shrinking_to; /* the rank's new membership, while a shrink is under way */
};

/* Its communicator's description, or else the name. Not safe to print. */
static inline const char *membership_title(const struct membership *membership)
{
    return *membership->labels.description ? membership->labels.description : membership->name;
}

static inline bool membership_is_split(const struct membership *membership)
{
    return membership->join.parent && !membership->join.vacancies;
}

/* Starts the time-out of its join. */
void membership_start_timer(struct membership *membership, uint64_t left_ms);

/* Asks the coordinator to give its join request back, and holds that from then on. */
void membership_recall(struct membership *membership);

/* Moves it to the connection, and sends its join request if that is ready. NULL detaches it. */
void membership_attach(struct membership *membership, struct coord_conn *coord_conn);
/* For its coord conn, once that is ready, or the network has failed to open. */
void membership_send_join(struct membership *membership, const struct error *network_err);

/* Takes the coordinator's refusal, which may be a call to ask again. */
void membership_take_refusal(struct membership *membership, const Colld__Peer__Refuse *refuse);

/* Its communicator forms, and may start on other nodes from now on. */
void membership_bind(struct membership *membership, struct communicator *communicator,
                     uint32_t member);

/* These answer the Join. Refusing frees the membership. */
void membership_accept(struct membership *membership, Colld__Joined *joined, const int fds[3]);
void membership_refuse(struct membership *membership, const struct error *err);

/* Where a split of it meets: at its coordinator, or the one that takes over. NULL if it fails. */
struct coord_conn *membership_split_coord_conn(const struct membership *parent);

/* Refuses its join, unless that is a split that can follow its parent. */
void membership_lose_coord_conn(struct membership *membership, const struct error *err);

/* No colld has answered. A restricted client hears of that only when its time is up. */
void membership_miss_coordinator(struct membership *membership, const struct error *err);

/* Whether it is a restricted client's, and no colld has answered at its coordinator's address. */
bool membership_is_unanswered(const struct membership *membership);

/* Whether it waits for its coordinator to answer, or for other ranks. */
static inline bool membership_is_in_rendezvous(const struct membership *membership)
{
    return membership->join.coord_conn || membership_is_unanswered(membership);
}

/* Appends what its join is waiting for, other than more ranks. */
void membership_explain(const struct membership *membership, char *text, size_t size);

/* Refuses a join that is still in its rendezvous, and all others that wait with it. */
void membership_cancel(struct membership *membership, const struct error *err);

/* Refuses the Join with this id, and no other rank's, unless its communicator is forming. */
void memberships_give_up(struct session *session, uint64_t rpc_id);

/* Its communicator has failed, so the joins that split or grow it must not wait for long. */
void membership_orphan_joins(const struct membership *parent);

void membership_end(struct membership *membership, bool died);

/* The session has ended, so its ranks count as dead. Returns false if none was left. */
bool memberships_end_newest(struct session *session);

/* The first finds only those that have joined; the second only those that wait. */
struct membership *membership_find(const struct session *session, uint64_t handle);
struct membership *membership_find_join(const struct coord_conn *coord_conn, uint64_t join_id);
