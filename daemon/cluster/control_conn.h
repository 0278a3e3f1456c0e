/* A control connection between a node and a coordinator: its greeting, seal and heartbeat. */
#pragma once

#include "daemon/cluster/cipher.h"
#include "daemon/core/framed_socket.h"
#include "daemon/service.h"
#include "proto/peer.pb-c.h"

struct peer;

struct peer_handler {
    const char *role; /* of the other end; NULL keeps it out of the status */
    bool calls;       /* this end made the connection */
    void (*greeted)(struct peer *peer);
    /* Returns false if the message is invalid, which ends the connection. */
    bool (*message)(struct peer *peer, const Colld__Peer__Message *message);
    void (*lost)(struct peer *peer, const char *why); /* must call peer_close() */
    bool (*in_use)(const struct peer *peer);          /* silence matters now */
};

struct peer {
    struct list node, of_locals;
    const struct peer_handler *handler;
    struct connection *connection;
    struct seal seal;
    bool remote, has_key;
    int owner_socket; /* see owner.h; or -1 */
    bool is_daemon;   /* it has sent a colld's greeting, whether that suits or not */
    bool sealed;      /* keys are agreed */
    bool greeted; /* it has proved that it holds the cluster key; until then its name is a claim */
    uint64_t daemon;
    char name[SHOWN_NAME_SIZE];
    char address[ADDRESS_TEXT_SIZE];
    unsigned silent_ticks;
};

/* The reason for a loss that is no fault in itself. It may be the network's doing, like any other.
 */
extern const char peer_hung_up[];

void peers_init(void);
const struct list *peers_all(void);

/* Takes the socket, also if it fails. */
bool peer_open(struct peer *peer, int socket, const struct peer_handler *handler);
void peer_close(struct peer *peer);

/* body is the member of the oneof that the case names. Does nothing on a closed peer. */
void peer_send(struct peer *peer, uint64_t communicator, Colld__Peer__Message__BodyCase body_case,
               const void *body);

void peer_send_failure(struct peer *peer, uint64_t communicator, const struct fault *fault);

/* A status and a text from another daemon, made safe to pass on. */
void fault_from_peer(struct fault *fault, uint32_t status, const char *text);

#define PEER_BODY(name) COLLD__PEER__MESSAGE__BODY_##name
