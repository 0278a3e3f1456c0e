#include "daemon/session/session.h"

#include "base/text.h"
#include "daemon/comm/communicator.h"
#include "daemon/core/log.h"

#include <fcntl.h>
#include <sys/syscall.h>

#define MAX_SESSIONS 32768
#define MAX_ERRANDS 256
/* Of one turn of the loop, for one user: heartbeats must get through. */
#define MOST_QUERY_TIME (100 * MILLISECOND)

static struct list sessions = {&sessions, &sessions};
static size_t session_count;
static int own_process = -1;

/* Before Linux 5.3, a pipe that nothing writes to ends with the process too. */
bool sessions_init(void)
{
    int ends[2];
    own_process = (int)syscall(SYS_pidfd_open, getpid(), 0);
    if (own_process < 0 && !pipe2(ends, O_CLOEXEC))
        own_process = ends[0];
    return own_process >= 0;
}

const struct list *sessions_all(void)
{
    return &sessions;
}

size_t sessions_count(void)
{
    return session_count;
}

static void session_drop(struct session *session)
{
    if (!--session->holders)
        free(session);
}

static void on_watch_closed(uv_handle_t *handle)
{
    struct session *session = CONTAINER_OF(handle, struct session, exit_watch);
    close_fd(&session->pidfd);
    session_drop(session);
}

static void session_end(struct session *session)
{
    framed_socket_close(session->connection);
    session->connection = NULL;
    /* Ending one membership may refuse, and so end, others. The newest goes first, since the one
     * that it grows from must tell its shrink agreement what has become of it. */
    while (!list_empty(&session->memberships))
        membership_end(CONTAINER_OF(session->memberships.previous, struct membership, of_session),
                       true);
    memory_clear(session);
    list_remove(&session->node);
    session_count--;
    charge_refund(&session->charge);
    if (session->pidfd >= 0)
        uv_close((uv_handle_t *)&session->exit_watch, on_watch_closed);
    else
        session_drop(session);
}

void sessions_close(void)
{
    list_for_each(struct session, session, &sessions, node)
        session_end(session);
}

void session_reply(struct session *session, uint64_t rpc_id, Colld__Reply *reply, const int *fds,
                   size_t fd_count)
{
    reply->id = rpc_id;
    if (session->connection && rpc_id)
        framed_socket_send(session->connection, &reply->base, fds, fd_count);
}

static Colld__Reply refusal(const struct error *err)
{
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.status = err->status;
    reply.text = (char *)err->text;
    return reply;
}

void session_refuse(struct session *session, uint64_t rpc_id, const struct error *err)
{
    Colld__Reply reply = refusal(err);
    session_reply(session, rpc_id, &reply, NULL, 0);
}

/* Says why, as its last word, and ends the session. */
static void session_expel(struct session *session, coll_status status, const char *why)
{
    struct error err;
    error_format(&err, status, "colld dropped the client with pid %d: %s", session->pid, why);
    log_line(LOG_NOTICE, "%s", err.text + strlen("colld "));
    Colld__Reply reply = refusal(&err);
    framed_socket_send(session->connection, &reply.base, NULL, 0);
    session_end(session);
}

void *session_work_item_new(struct session *session, uint64_t rpc_id, size_t size)
{
    static const struct error too_many = {COLL_ERR_LIMIT, "the client has too many requests open"};
    bool allowed = session->work_count < MAX_ERRANDS;
    struct session_work *work_item = allowed ? calloc(1, size) : NULL;
    if (!work_item) {
        session_refuse(session, rpc_id, allowed ? &out_of_memory : &too_many);
        return NULL;
    }
    work_item->session = session;
    work_item->rpc_id = rpc_id;
    session->work_count++;
    session->holders++;
    return work_item;
}

void session_work_item_free(struct session_work *work_item)
{
    work_item->session->work_count--;
    session_drop(work_item->session);
    free(work_item);
}

static void session_greet(struct session *session, const Colld__Rpc *rpc_id)
{
    if (rpc_id->body_case != COLLD__RPC__BODY_HELLO) {
        session_expel(session, COLL_ERR_INVALID, "its first message must be a hello");
        return;
    }
    session->greeted = true;
    session->protocol = rpc_id->hello->protocol;
    framed_socket_allow(session->connection, MAX_MESSAGE_BYTES);
    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.protocol = CLIENT_PROTOCOL;
    hello.version = COLLD_VERSION;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_HELLO;
    reply.hello = &hello;
    session_reply(session, rpc_id->id, &reply, &own_process, 1);
}

static void membership_report(struct membership *membership, const Colld__Report *report)
{
    struct communicator *communicator = membership->communicator;
    if (!*report->text) {
        /* Each is a message on a connection that other users' jobs depend on. */
        if (engine_comm_first_timeout(communicator->engine_comm, membership->member))
            communicator_stalled(communicator, membership->member, report->op_queue,
                                 report->timeout_ms);
        return;
    }
    struct error said, err;
    error_from_peer(&said, report->status, report->text);
    error_format(&err, said.status, "\"%s\": ", communicator->rank_map.name);
    rank_map_describe(&communicator->rank_map, membership->rank, err.text, sizeof err.text);
    text_append(err.text, sizeof err.text, " %s", said.text);
    communicator_fail(communicator, &err, true);
}

/* The messages about a membership. They are answered only if the client asks for that. */
static void session_order(struct session *session, const Colld__Rpc *rpc_id, uint64_t handle)
{
    struct membership *membership = membership_find(session, handle);
    if (!membership) {
        session_refuse(session, rpc_id->id,
                       &(struct error){COLL_ERR_INVALID, "the client has no such communicator"});
        return;
    }
    struct engine_comm *engine_comm = membership->communicator->engine_comm;
    if (rpc_id->body_case == COLLD__RPC__BODY_SUBMIT)
        engine_comm_post_submit(engine_comm, membership->member, rpc_id->submit);
    else if (rpc_id->body_case == COLLD__RPC__BODY_FORGET)
        engine_comm_post_forget(engine_comm, membership->member, rpc_id->forget->sync_point);
    else if (rpc_id->body_case == COLLD__RPC__BODY_REPORT)
        membership_report(membership, rpc_id->report);
    else
        membership_end(membership, false);
    session_reply(session, rpc_id->id, &(Colld__Reply)COLLD__REPLY__INIT, NULL, 0);
}

static uint64_t thread_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

/* A query is a few bytes, and its answer may take milliseconds. */
static void session_query(struct session *session, const Colld__Rpc *rpc_id)
{
    static const struct error too_many = {COLL_ERR_LIMIT,
                                          "this user has sent colld too many queries at once"};
    struct account *account = session->account;
    if (account->turn != uv_now(&service.loop)) {
        account->turn = uv_now(&service.loop);
        account->query_time = 0;
    }
    if (account->query_time > MOST_QUERY_TIME && !session->admin) {
        session_refuse(session, rpc_id->id, &too_many);
        return;
    }
    uint64_t start = thread_time();
    status_query(session, rpc_id->id, rpc_id->query);
    account->query_time += thread_time() - start;
}

static void session_refuse_release(struct session *session, uint64_t rpc_id)
{
    struct error err;
    error_format(&err, COLL_ERR_UNSUPPORTED,
                 "libcollclient speaks protocol %u, and the running colld %s protocol %d: %s",
                 session->protocol, COLLD_VERSION, CLIENT_PROTOCOL,
                 session->protocol < CLIENT_PROTOCOL
                     ? "upgrade the program's libcollclient to the daemon's release"
                     : "upgrade colld to the library's release, and restart it");
    session_refuse(session, rpc_id, &err);
}

static void session_dispatch(struct session *session, const Colld__Rpc *rpc_id)
{
    if (session->protocol != CLIENT_PROTOCOL && rpc_id->body_case != COLLD__RPC__BODY_QUERY) {
        session_refuse_release(session, rpc_id->id);
        return;
    }
    switch (rpc_id->body_case) {
    case COLLD__RPC__BODY_JOIN:
        membership_join(session, rpc_id->id, rpc_id->join);
        break;
    case COLLD__RPC__BODY_LEAVE:
        session_order(session, rpc_id, rpc_id->leave->handle);
        break;
    case COLLD__RPC__BODY_SUBMIT:
        session_order(session, rpc_id, rpc_id->submit->handle);
        break;
    case COLLD__RPC__BODY_FORGET:
        session_order(session, rpc_id, rpc_id->forget->handle);
        break;
    case COLLD__RPC__BODY_REPORT:
        session_order(session, rpc_id, rpc_id->report->handle);
        break;
    case COLLD__RPC__BODY_ALLOCATE:
        memory_allocate(session, rpc_id->id, rpc_id->allocate);
        break;
    case COLLD__RPC__BODY_IMPORT:
        memory_import(session, rpc_id->id, rpc_id->import);
        break;
    case COLLD__RPC__BODY_RELEASE:
        memory_release(session, rpc_id->release->region);
        session_reply(session, rpc_id->id, &(Colld__Reply)COLLD__REPLY__INIT, NULL, 0);
        break;
    case COLLD__RPC__BODY_MAP_PEER:
        memory_map_peer(session, rpc_id->id, rpc_id->map_peer);
        break;
    case COLLD__RPC__BODY_QUERY:
        session_query(session, rpc_id);
        break;
    case COLLD__RPC__BODY_HELLO:
        session_expel(session, COLL_ERR_INVALID, "it said hello twice");
        break;
    default:
        session_refuse(session, rpc_id->id,
                       &(struct error){COLL_ERR_UNSUPPORTED,
                                       "colld " COLLD_VERSION " does not know this request"});
    }
}

static void on_message(void *context, const ProtobufCMessage *message)
{
    struct session *session = context;
    (session->greeted ? session_dispatch : session_greet)(session, (const void *)message);
}

static void on_lost(void *context, const char *why)
{
    if (why)
        session_expel(context, COLL_ERR_INVALID, why);
    else
        session_end(context);
}

/* A forked child may keep the socket open after the client itself has gone. */
static void on_process_exit(uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    struct session *session = CONTAINER_OF(poll, struct session, exit_watch);
    framed_socket_drain(session->connection);
    if (session->connection)
        session_end(session);
}

static void session_watch_process(struct session *session)
{
    session->pidfd = (int)syscall(SYS_pidfd_open, session->pid, 0);
    if (session->pidfd >= 0 && uv_poll_init(&service.loop, &session->exit_watch, session->pidfd))
        close_fd(&session->pidfd);
    if (session->pidfd >= 0)
        uv_poll_start(&session->exit_watch, UV_READABLE, on_process_exit);
}

static void session_open(int socket, bool admin)
{
    static const struct framed_socket_handler handler = {&colld__rpc__descriptor, on_message,
                                                         on_lost, 16 * MIB};
    static uint64_t last_id;
    struct ucred credentials;
    struct session *session = calloc(1, sizeof *session);
    if (!session || getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials,
                               &(socklen_t){sizeof credentials})) {
        free(session);
        close(socket);
        return;
    }
    *session = (struct session){.id = ++last_id,
                                .user = credentials.uid,
                                .pid = credentials.pid,
                                .admin = admin,
                                .holders = 1};
    session->account = account_of(credentials.uid);
    session->connection = framed_socket_new(&service.loop, socket, &handler, session);
    if (!session->connection) {
        free(session);
        return;
    }
    list_init(&session->memberships);
    list_init(&session->regions);
    list_append(&sessions, &session->node);
    session_watch_process(session);
    struct error err;
    if (++session_count > MAX_SESSIONS && !admin)
        session_expel(session, COLL_ERR_LIMIT, "there are too many clients");
    else if (!session->account)
        session_expel(session, out_of_memory.status, out_of_memory.text);
    else if (!admin && charge_take(&session->charge, session->account, QUOTA_CONNECTIONS, 1, &err))
        session_expel(session, err.status, err.text);
}

void session_accept(int socket)
{
    session_open(socket, false);
}

void session_accept_admin(int socket)
{
    session_open(socket, true);
}
