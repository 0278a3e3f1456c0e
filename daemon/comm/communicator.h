/* A communicator on this node: its board, its team in the engine, and its tie to the coordinator.
 */
#pragma once

#include "daemon/comm/membership.h"

struct communicator {
    struct list node, of_uplink;
    struct uplink *uplink; /* NULL once that is lost */
    struct roster roster;
    struct team *team;
    struct petition *petition;
    char name[MAX_NAME_BYTES + 1]; /* as the user wrote it */
    uid_t user;
    uint32_t coordinator_node; /* past the last if the coordinator has no ranks */
    int board_fd;              /* until the members have it */
    bool prepared, started, closing;
    bool cancelled; /* by its coordinator, so it has started nowhere */
    struct communicator_notes notes;
    struct fault fault;               /* COLL_OK until it fails */
    uint32_t staying;                 /* members that the engine has not yet seen off */
    struct membership *memberships[]; /* [member]; NULL once gone */
};

/* These two return false if the coordinator's message is invalid. */
bool communicator_form(struct uplink *uplink, uint64_t id, const Colld__Peer__Form *form);
bool communicator_receive(struct communicator *communicator, const Colld__Peer__Message *message);

/* `spread` has the coordinator fail it on the other nodes too. */
void communicator_fail(struct communicator *communicator, const struct fault *fault, bool spread);
void communicator_lose_uplink(struct communicator *communicator, const struct fault *fault);
void communicator_remove(struct communicator *communicator, uint32_t member, bool died);

const struct list *communicators_all(void);

void communicator_tell(struct communicator *communicator, Colld__Peer__Message__BodyCase body_case,
                       const void *body);

/* stall.c: a member's current call on a track has timed out. */
void communicator_stalled(struct communicator *communicator, uint32_t member, uint32_t track,
                          uint64_t timeout_ms);
void communicator_answer_census(struct communicator *communicator,
                                const Colld__Peer__Census *census);
/* The topic with which a waiting client makes sure that the daemon still runs. */
void stall_take_pulse(struct session *session, uint64_t ask, const char *argument);
