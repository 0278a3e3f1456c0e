/* A control connection between a node and a coordinator: its greeting, seal and heartbeat. */
#pragma once

#include "daemon/cluster/conn/cipher.h"
#include "daemon/core/framed_socket.h"
#include "daemon/lifecycle.h"
#include "proto/peer.pb-c.h"

struct control_conn;

struct control_conn_handler {
    const char *role; /* of the other end; NULL keeps it out of the status */
    bool calls;       /* this end made the connection */
    void (*greeted)(struct control_conn *conn);
    /* Returns false if the message is invalid, which ends the connection. */
    bool (*message)(struct control_conn *conn, const Colld__Peer__Message *message);
    void (*lost)(struct control_conn *conn, const char *why); /* must call control_conn_close() */
    bool (*in_use)(const struct control_conn *conn);          /* silence matters now */
};

struct control_conn {
    struct list node, of_locals;
    const struct control_conn_handler *handler;
    struct framed_socket *connection;
    struct cipher cipher;
    bool remote, has_key;
    int owner_socket; /* see owner.h; or -1 */
    bool is_daemon;   /* it has sent a colld's greeting, whether that suits or not */
    bool encrypted;   /* keys are agreed */
    bool greeted; /* it has proved that it holds the cluster key; until then its name is a claim */
    uint64_t daemon;
    char name[SHOWN_NAME_SIZE];
    char address[ADDRESS_TEXT_SIZE];
    unsigned silent_ticks;
};

/* The reason for a loss that is no fault in itself. It may be the network's doing, like any other.
 */
extern const char control_conn_hung_up[];

void control_conns_init(void);
const struct list *control_conns_all(void);

/* Takes the socket, also if it fails. */
bool control_conn_open(struct control_conn *conn, int socket,
                       const struct control_conn_handler *handler);
void control_conn_close(struct control_conn *conn);

/* body is the member of the oneof that the case names. Does nothing on a closed peer. */
void control_conn_send(struct control_conn *conn, uint64_t communicator,
                       Colld__Peer__Message__BodyCase body_case, const void *body);

void control_conn_send_failure(struct control_conn *conn, uint64_t communicator,
                               const struct error *err);

/* A status and a text from another daemon, made safe to pass on. */
void error_from_peer(struct error *err, uint32_t status, const char *text);

#define PEER_BODY(name) COLLD__PEER__MESSAGE__BODY_##name
