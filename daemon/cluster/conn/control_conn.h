/*
 * A control connection between two daemons, which carries the messages of proto/peer.proto and
 * never any data. It does the handshake, encrypts all that follows, and reports the loss of the
 * other end. The struct lives inside its owner, such as a coord_conn or a node_conn. It runs on the
 * control loop.
 *
 * One between a node and its coordinator outlives its socket. Each end keeps what it has sent until
 * the other has counted it, and sends the rest again once a redial (redial.h) has found a new
 * socket. So its owner gets every message once and in order, until lost() is called.
 */
#pragma once

#include "daemon/cluster/conn/handshake.h"
#include "daemon/cluster/conn/heartbeat.h"
#include "daemon/cluster/conn/local_pump.h"
#include "daemon/cluster/conn/outbox.h"
#include "daemon/core/service.h"
#include "proto/peer.pb-c.h"

struct control_conn;

struct control_conn_handler {
    const char *role; /* of the other end; NULL keeps it out of the status */
    bool calls;       /* this end made the connection */
    void (*authenticated)(struct control_conn *conn);
    /* Returns false if the message is invalid, which ends the connection. */
    bool (*message)(struct control_conn *conn, const Colld__Peer__Message *message);
    void (*lost)(struct control_conn *conn, const char *why); /* must call control_conn_close() */
    bool (*in_use)(const struct control_conn *conn);          /* silence matters now */
    bool resumes;
};

struct control_conn {
    struct list node;
    const struct control_conn_handler *handler;
    struct framed_socket *connection; /* NULL while it is broken, and once closed */
    struct cipher cipher;
    struct handshake handshake;
    struct heartbeat heartbeat;
    struct outbox outbox;
    bool *closed;               /* while it takes messages, whose handlers may free it */
    struct local_end local_end; /* unless it is remote */
    bool open;
    bool remote; /* over TCP, and not this daemon's own socket pair */

    /* How far the handshake has come. */
    bool is_daemon;        /* the other end has sent a Hello, acceptable or not */
    bool is_other_release; /* and that names another protocol */
    bool encrypted;        /* the keys are agreed */
    bool authenticated;    /* it has proved that it holds the cluster key */

    /* For resuming. */
    uint64_t id_part, id; /* the id is 0 unless both ends can */
    uint64_t received, attempts;
    const char *broken; /* why it has no socket */
    struct redial *redial;
    char advertised[HOST_PORT_TEXT_SIZE]; /* where the other end says that it listens, if it has */

    /* The other end. Its name cannot be trusted until it is authenticated. */
    uint64_t daemon;
    char name[SHOWN_NAME_SIZE];
    char address[ADDRESS_TEXT_SIZE];
};

/* The reason that lost() gets if the other end just closed the connection. Compare the pointer. */
extern const char control_conn_hung_up[];
extern const char control_conn_silent[];

void control_conns_init(void);
const struct list *control_conns_all(void);

/* Takes the socket, also if it fails. */
bool control_conn_open(struct control_conn *conn, int socket,
                       const struct control_conn_handler *handler);
void control_conn_close(struct control_conn *conn);

/* Opens one to that process of the daemon, if it is still there, and else to the current one. */
bool control_conn_open_to(struct control_conn *conn, int socket,
                          const struct control_conn_handler *handler, uint64_t callee);
#define CURRENT_PROCESS 2 /* no daemon has an even id */

/* These two are for its redial. The reason must stay valid, and the first one counts. */
void control_conn_drop_socket(struct control_conn *conn, const char *why);
/* Takes over the socket of `fresh`. False if the other end cannot have received that many. */
bool control_conn_resume(struct control_conn *conn, struct control_conn *fresh, uint64_t received);

/* body is the member of the oneof that the case names. Does nothing on a closed connection. */
void control_conn_send(struct control_conn *conn, uint64_t communicator,
                       Colld__Peer__Message__BodyCase body_case, const void *body);

/* The same, but it waits for the next message, which is a heartbeat at the latest, and rides on it.
 */
void control_conn_send_later(struct control_conn *conn, uint64_t communicator,
                             Colld__Peer__Message__BodyCase body_case, const void *body);

void control_conn_send_failure(struct control_conn *conn, uint64_t communicator,
                               const struct error *err);

/* A status and a text from another daemon, made safe to pass on. */
void error_from_peer(struct error *err, uint32_t status, const char *text);

#define PEER_BODY(name) COLLD__PEER__MESSAGE__BODY_##name
