/*
 * A communicator on this node. It owns the shm segment and the engine comm, and connects them to
 * the local ranks' memberships and to the coordinator. It is prepared when the engine has opened
 * it, starts when all nodes are prepared, and frees itself after its last rank has left. It belongs
 * to the control loop, but the engine reads its rank map.
 */
#pragma once

#include "base/hash_table.h"
#include "daemon/comm/membership.h"
#include "daemon/comm/takeover.h"
#include "daemon/engine/engine_comm.h"

struct communicator {
    struct list node, of_coord_conn;
    struct hash_node by_id;
    struct coord_conn *coord_conn; /* NULL once that is lost */
    struct network_hold network_hold;
    struct rank_map rank_map;
    struct engine_comm *engine_comm;
    struct shrink_client *shrink_client;
    struct takeover takeover;
    struct reattachment *reattachment; /* while it awaits members; see reattach.h */
    struct list pools;                 /* see pools.h */
    char name[MAX_NAME_BYTES + 1];     /* as the user wrote it */
    struct labels labels;              /* only the texts; the rank map has the global ranks */
    uid_t user;
    struct charge for_memory, for_fds, for_mapping;
    struct message release;
    uint32_t coordinator_node; /* past the last if the coordinator has no ranks */
    int shm_fd;                /* until the members have it */
    bool prepared, started, closing;
    bool cancelled;  /* by its coordinator, so it has started nowhere */
    bool has_passed; /* over its backlog, and the coordinator has yet to answer */
    struct communicator_notes notes;
    struct error err;                 /* the verdict; COLL_OK until it fails */
    struct error reported;            /* to the coordinator, which may yet start it */
    uint32_t staying;                 /* members that the engine has not let go, and a takeover */
    struct membership *memberships[]; /* [member]; NULL once gone, or while awaited */
};

/* NULL if memory runs out. The caller fills in the rank map and the memberships, and opens it. */
struct communicator *communicator_new(struct coord_conn *coord_conn, uint64_t id,
                                      const Colld__Peer__Form *form);

/* Creates the engine comm, and the shm segment unless shm_fd is set. If this succeeds, it frees
 * itself in the end. */
coll_status communicator_open(struct communicator *communicator, const Colld__Peer__Form *form,
                              struct error *err);

/* Only for one that has not been opened. */
void communicator_free(struct communicator *communicator);

/* Returns false if the coordinator's message is invalid. */
bool communicator_receive(struct communicator *communicator, const Colld__Peer__Message *message);

/* `spread` has the coordinator fail it on the other nodes too. */
void communicator_fail(struct communicator *communicator, const struct error *err, bool spread);
void communicator_lose_coord_conn(struct communicator *communicator, const struct error *err);
void communicator_remove(struct communicator *communicator, uint32_t member, bool died);

/* One that was staying has gone. The last closes it. */
void communicator_release(struct communicator *communicator);

/* Whether the member has left or died. */
bool communicator_lacks(const struct communicator *communicator, uint32_t member);

const struct list *communicators_all(void);

/* NULL if there is none, or its last rank has gone. */
struct communicator *communicator_find(const struct coord_conn *coord_conn, uint64_t id);

/* Sends to the coordinator, unless that is lost. */
void communicator_tell(struct communicator *communicator, Colld__Peer__Message__BodyCase body_case,
                       const void *body);
void communicator_tell_leave(struct communicator *communicator,
                             const struct leave_event *leave_event);
void communicator_tell_passed(struct communicator *communicator, bool found);

void error_exited_while_joining(struct error *err, const struct rank_map *rank_map,
                                uint32_t member);

/* Whether one of its ranks on this node has named a GPU. */
bool communicator_has_gpus(const struct communicator *communicator);
