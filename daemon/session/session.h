/*
 * A session is one client's connection to the daemon. It holds the client's identity and all that
 * the client owns, which is released when the connection closes or the process exits. This module
 * owns the sessions, answers their Hello and sends their replies. It runs on the control loop.
 */
#pragma once

#include "base/list.h"
#include "daemon/cluster/egress.h"
#include "daemon/core/framed_socket.h"
#include "daemon/core/quota.h"
#include "daemon/core/service.h"
#include "proto/client.pb-c.h"

#include <jansson.h>

struct session {
    struct list node;
    uint64_t id;
    uid_t user; /* from the socket, never from the client */
    pid_t pid;
    struct account *account;
    struct charge charge, for_fds;
    bool admin;                       /* it came through the administration socket */
    struct framed_socket *connection; /* NULL once it has ended */
    bool greeted;                     /* it has sent its Hello */
    uint32_t protocol;                /* the client's */
    bool only_queries;                /* it has said so, and may have chosen a retired process */
    bool is_adopted;                  /* a sibling has admitted it, and passed it on */
    bool is_outdated; /* it is here only because the current process has another protocol */
    bool has_turn;    /* for its next request; see pacing.h */
    struct message turn, ending;
    uv_poll_t exit_watch;
    int pidfd;
    struct list memberships, regions;
    uint32_t membership_count, region_count, pending_count;
    unsigned holders; /* of its memory: itself until it ends, and its pending RPCs */
};

#define ONLY_ADMINISTRATORS(verb)                                                                  \
    "only an administrator may " verb " colld: that takes access to its administration socket, "   \
    "as root has on the host"

/* How the layers above serve a session. */
struct session_handler {
    void (*rpc)(struct session *session, const Colld__Rpc *rpc); /* each one after the Hello */
    /* Frees a little of what an ended session holds. Returns false once nothing was left. */
    bool (*shed)(struct session *session);
};

bool sessions_init(const struct session_handler *handler);
void session_accept(int socket);
void session_accept_admin(int socket);
void session_accept_outdated(int socket);

/* Takes the socket of a client that a sibling has served so far. NULL if that fails. */
struct session *session_adopt(int socket);

void session_end(struct session *session);
void sessions_close(void);
uint64_t sessions_last_id(void);
size_t sessions_count(void);
const struct list *sessions_all(void);

/* Keeps the session's memory valid, even after it has ended. */
void session_hold(struct session *session);
void session_release(struct session *session);

/* Tells the client why, and ends the session. */
void session_expel(struct session *session, coll_status status, const char *why);

/* Whether the limits of egress.h apply to it. */
static inline bool session_is_restricted(const struct session *session)
{
    return !session->admin && egress_is_restricted(session->user, session->pid);
}

/* Whether it may inspect or abort that user's jobs. Root is a user like any other. */
static inline bool session_may_see(const struct session *session, uid_t user)
{
    return session->admin || session->user == user;
}

/* These do nothing if the session has ended, or the RPC wants no reply. */
void session_reply(struct session *session, uint64_t rpc_id, Colld__Reply *reply, const int *fds,
                   size_t fd_count);
void session_refuse(struct session *session, uint64_t rpc_id, const struct error *err);

/* Replies to a query. The first takes the value. In both, NULL means that memory ran out. */
void session_reply_json(struct session *session, uint64_t rpc_id, json_t *value);
void session_reply_text(struct session *session, uint64_t rpc_id, const char *text);
