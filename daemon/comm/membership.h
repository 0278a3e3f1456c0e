/* One rank's place in a communicator, from its Join until it leaves or its session ends. */
#pragma once

#include "daemon/comm/coord_conn.h"
#include "daemon/comm/notes.h"
#include "daemon/session/session.h"
#include "gpu/gpu.h"
#include "plan/tuning.h"

struct membership {
    uv_timer_t timer;
    uint64_t handle; /* also its ticket with the coordinator */
    struct session *session;
    struct list of_session;
    struct charge charge;

    uint64_t rpc_id; /* the Join that is still to be answered */
    bool joined;
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
    uint32_t rank, size, flags, weight;
    uint32_t identity; /* these three as in Enrol */
    uint64_t launch, together;
    uint64_t timeout_ms;
    struct tuning wishes;
    bool direct; /* it may use that lane */
    bool has_gpu;
    uint8_t gpu[GPU_UUID_BYTES];

    bool spare, takes_any_rank;
    uint32_t vacancies;
    uint64_t parent;            /* the handle that it splits or grows from, or 0 */
    struct error *parent_error; /* once that has failed */

    uint64_t origin; /* the handle that it shrinks or grows from, or 0 */
    /* While a shrink runs, the rank's old and new memberships point at each other. */
    struct membership *predecessor, *successor;
    uint32_t *exclude;
    size_t exclude_count;
    bool allow_minority, impatient;

    struct coord_conn *coord_conn; /* until the communicator has formed */
    struct list of_coord_conn;
    bool join_sent, withdrawn;
    /* For a restricted client (egress.h): the coordinator, until a colld has answered there. */
    char *unreached;
    uint64_t deadline; /* by the loop's clock */

    struct communicator *communicator;
    uint32_t member;
    struct member_notes notes;
};

void membership_join(struct session *session, uint64_t rpc_id, const Colld__Join *join);

/* Has it wait on the coordinator connection, and enrols it if that is ready. NULL only detaches it.
 */
void membership_attach(struct membership *membership, struct coord_conn *coord_conn);
void membership_send_join(struct membership *membership);

/* Its communicator forms, and may start on other nodes from now on. */
void membership_place(struct membership *membership, struct communicator *communicator,
                      uint32_t member);

/* These answer the Join. Refusing frees the membership. */
void membership_accept(struct membership *membership, Colld__Joined *joined, const int fds[2]);
void membership_refuse(struct membership *membership, const struct error *err);

/* No colld has answered. A restricted client hears of that only when its time is up. */
void membership_miss_coordinator(struct membership *membership, const struct error *err);

bool membership_is_unanswered(const struct membership *membership);

/* Whether it waits for its coordinator to answer, or for other ranks. */
static inline bool membership_is_in_rendezvous(const struct membership *membership)
{
    return membership->coord_conn || membership_is_unanswered(membership);
}

/* Appends what its join is waiting for, other than more ranks. */
void membership_explain(const struct membership *membership, char *text, size_t size);

/* Refuses a join that still gathers, and all others that wait with it. */
void membership_cancel(struct membership *membership, const struct error *err);

/* Its communicator has failed, so the joins that split or grow it must not wait for long. */
void membership_orphan_joins(const struct membership *parent);

void membership_end(struct membership *membership, bool died);

/* The first finds only those that have joined; the second only those that wait. */
struct membership *membership_find(const struct session *session, uint64_t handle);
struct membership *membership_find_join(const struct coord_conn *coord_conn, uint64_t join_id);
