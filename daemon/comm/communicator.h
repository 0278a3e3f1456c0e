/* A communicator on this node: its shm segment, its engine comm in the engine, and its tie to the
 * coordinator.
 */
#pragma once

#include "daemon/comm/membership.h"

struct communicator {
    struct list node, of_coord_conn;
    struct coord_conn *coord_conn; /* NULL once that is lost */
    struct rank_map rank_map;
    struct engine_comm *engine_comm;
    struct shrink_client *shrink_client;
    char name[MAX_NAME_BYTES + 1]; /* as the user wrote it */
    uid_t user;
    uint32_t coordinator_node; /* past the last if the coordinator has no ranks */
    int shm_fd;                /* until the members have it */
    bool prepared, started, closing;
    bool cancelled; /* by its coordinator, so it has started nowhere */
    struct communicator_notes notes;
    struct error err;                 /* COLL_OK until it fails */
    uint32_t staying;                 /* members that the engine has not yet seen off */
    struct membership *memberships[]; /* [member]; NULL once gone */
};

/* These two return false if the coordinator's message is invalid. */
bool communicator_form(struct coord_conn *coord_conn, uint64_t id, const Colld__Peer__Form *form);
bool communicator_receive(struct communicator *communicator, const Colld__Peer__Message *message);

/* `spread` has the coordinator fail it on the other nodes too. */
void communicator_fail(struct communicator *communicator, const struct error *err, bool spread);
void communicator_lose_coord_conn(struct communicator *communicator, const struct error *err);
void communicator_remove(struct communicator *communicator, uint32_t member, bool died);

const struct list *communicators_all(void);

void communicator_tell(struct communicator *communicator, Colld__Peer__Message__BodyCase body_case,
                       const void *body);

/* stall.c: a member's current call on an op queue has timed out. */
void communicator_stalled(struct communicator *communicator, uint32_t member, uint32_t op_queue,
                          uint64_t timeout_ms);
void communicator_answer_straggler_query(struct communicator *communicator,
                                         const Colld__Peer__StragglerQuery *straggler_query);
/* The topic with which a waiting client makes sure that the daemon still runs. */
void stall_heartbeat(struct session *session, uint64_t rpc_id, const char *argument);
