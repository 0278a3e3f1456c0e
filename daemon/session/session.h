/* One client's connection, and all that it owns. */
#pragma once

#include "daemon/core/framed_socket.h"
#include "daemon/lifecycle.h"

struct session {
    struct list node;
    uint64_t id;
    uid_t user; /* from the socket, never from the client */
    pid_t pid;
    struct account *account;
    struct charge charge;
    bool admin;                       /* it came through the administration socket */
    struct framed_socket *connection; /* NULL once it has ended */
    bool greeted;
    uint32_t protocol; /* the client's */
    uv_poll_t exit_watch;
    int pidfd;
    struct list memberships, regions;
    uint32_t membership_count, region_count, work_count;
    unsigned holders;
};

bool sessions_init(void);
void session_accept(int socket);
void session_accept_admin(int socket);
void sessions_close(void);
size_t sessions_count(void);
const struct list *sessions_all(void);

/* Whether it may inspect or abort that user's jobs. Root is a user like any other. */
static inline bool session_may_see(const struct session *session, uid_t user)
{
    return session->admin || session->user == user;
}

/* These do nothing if the session has ended, or the ask wants no reply. */
void session_reply(struct session *session, uint64_t rpc_id, Colld__Reply *reply, const int *fds,
                   size_t fd_count);
void session_refuse(struct session *session, uint64_t rpc_id, const struct error *err);

/* A work item that will answer an ask. It keeps the session's memory, though not the session,
 * alive.
 */
struct session_work {
    struct work_item work_item;
    struct session *session;
    uint64_t rpc_id;
};

/* Returns zeroed memory that starts with a session_work; or refuses the ask and returns NULL. */
void *session_work_item_new(struct session *session, uint64_t rpc_id, size_t size);
void session_work_item_free(struct session_work *work_item);

/* memory.c */
void memory_allocate(struct session *session, uint64_t rpc_id, const Colld__Allocate *allocate);
void memory_import(struct session *session, uint64_t rpc_id, const Colld__Import *import);
void memory_release(struct session *session, uint64_t id);
void memory_map_peer(struct session *session, uint64_t rpc_id, const Colld__MapPeer *map);
void memory_clear(struct session *session);

/* status.c */
void status_query(struct session *session, uint64_t rpc_id, const Colld__Query *query);
