#include "daemon/session/session.h"

#include "daemon/core/log.h"
#include "daemon/core/sibling.h"
#include "daemon/session/pacing.h"
#include "proto/release.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#define MAX_SESSIONS 32768
#define SESSION_FDS 3 /* its socket, its process and its stack socket */
#define THROTTLE_MS 10

static struct list sessions = {&sessions, &sessions};
static size_t session_count;                             /* with those that are still ending */
static struct list throttled = {&throttled, &throttled}; /* the turns of those beyond the rate */
static uv_timer_t throttle_timer;
static uint64_t last_id;
static const struct session_handler *session_handler;
/* Sent to each client, which polls it to learn that the daemon has ended. */
static int own_process = -1;

/* Before Linux 5.3, a pipe that nothing writes to ends with the process too. */
bool sessions_init(const struct session_handler *handler)
{
    session_handler = handler;
    uv_timer_init(&service.loop, &throttle_timer);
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

uint64_t sessions_last_id(void)
{
    return last_id;
}

void session_hold(struct session *session)
{
    session->holders++;
}

void session_release(struct session *session)
{
    if (!--session->holders)
        free(session);
}

static void on_watch_closed(uv_handle_t *handle)
{
    struct session *session = CONTAINER_OF(handle, struct session, exit_watch);
    close_fd(&session->pidfd);
    session_release(session);
}

/* Returns whether there may be more to free. */
static bool session_shed(struct session *session)
{
    if (session_handler->shed(session))
        return true;
    session_count--;
    siblings_touch();
    charge_refund(&session->charge);
    charge_refund(&session->for_fds);
    if (session->pidfd >= 0)
        uv_close((uv_handle_t *)&session->exit_watch, on_watch_closed);
    else
        session_release(session);
    return false;
}

static void on_ending_turn(struct message *message)
{
    struct session *session = CONTAINER_OF(message, struct session, ending);
    struct account *account = session->account;
    if (session_shed(session)) {
        mailbox_repeat(&service.mailbox, account_share(account, THREAD_CONTROL), message);
        return;
    }
    account->control.ending--;
    service_release();
}

void session_end(struct session *session)
{
    struct account *account = session->account;
    framed_socket_close(session->connection);
    session->connection = NULL;
    list_remove(&session->node);
    if (session->pidfd >= 0)
        uv_poll_stop(&session->exit_watch);
    while (service.stopping || pacing_allows(account)) {
        uint64_t start = clock_now();
        bool more = session_shed(session);
        pacing_note_work(account, start);
        if (!more)
            return;
    }
    account->control.ending++;
    service_hold();
    mailbox_post_to(&service.mailbox, account_share(account, THREAD_CONTROL), &session->ending,
                    on_ending_turn);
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

void session_reply_text(struct session *session, uint64_t rpc_id, const char *text)
{
    if (!text) {
        session_refuse(session, rpc_id, &out_of_memory);
        return;
    }
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = (char *)text;
    session_reply(session, rpc_id, &reply, NULL, 0);
}

void session_reply_json(struct session *session, uint64_t rpc_id, json_t *value)
{
    CLEANUP(free_pointer) char *text = value ? json_dumps(value, JSON_COMPACT) : NULL;
    json_decref(value);
    session_reply_text(session, rpc_id, text);
}

void session_expel(struct session *session, coll_status status, const char *why)
{
    struct error err;
    error_format(&err, status, "colld dropped the client with pid %d: %s", session->pid, why);
    log_for(session->user, LOG_NOTICE, "%s", err.text + strlen("colld "));
    Colld__Reply reply = refusal(&err);
    framed_socket_send(session->connection, &reply.base, NULL, 0);
    session_end(session);
}

static void session_welcome(struct session *session, uint64_t rpc_id, uint32_t protocol)
{
    uint64_t siblings[64];
    session->greeted = true;
    session->protocol = protocol;
    framed_socket_allow(session->connection, MAX_MESSAGE_BYTES);
    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.protocol = this_release.client_protocol;
    hello.version = (char *)this_release.version;
    hello.daemon = service.id;
    hello.siblings = siblings;
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (sibling_serves(sibling) && hello.n_siblings < ARRAY_SIZE(siblings))
            siblings[hello.n_siblings++] = sibling->report->daemon;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_HELLO;
    reply.hello = &hello;
    session_reply(session, rpc_id, &reply, &own_process, 1);
}

static void session_greet(struct session *session, const Colld__Rpc *rpc)
{
    if (rpc->body_case != COLLD__RPC__BODY_HELLO) {
        session_expel(session, COLL_ERR_INVALID, "its first message must be a hello");
        return;
    }
    session->only_queries = rpc->hello->only_queries;
    session_welcome(session, rpc->id, rpc->hello->protocol);
}

static void on_message(void *context, const ProtobufCMessage *message)
{
    struct session *session = context;
    struct account *account = session->account;
    const Colld__Rpc *rpc = (const void *)message;
    bool counts = !session->admin && rpc->body_case != COLLD__RPC__BODY_SUBMIT;
    bool is_query = rpc->body_case == COLLD__RPC__BODY_QUERY;
    uint64_t start = clock_now(), used = is_query ? pacing_thread_time() : 0;
    (session->greeted ? session_handler->rpc : session_greet)(session, rpc);
    pacing_note_work(account, start);
    if (counts)
        pacing_note_request(account, is_query ? pacing_thread_time() - used : 0);
}

static void on_turn(struct message *message)
{
    struct session *session = CONTAINER_OF(message, struct session, turn);
    session->has_turn = true;
    if (session->connection)
        framed_socket_resume(session->connection);
    session_release(session);
    service_release();
}

static void session_await_turn(struct session *session)
{
    mailbox_post_to(&service.mailbox, account_share(session->account, THREAD_CONTROL),
                    &session->turn, on_turn);
}

static void on_throttle_over(UNUSED uv_timer_t *timer)
{
    list_for_each(struct session, session, &throttled, turn.node) {
        if (service.stopping || pacing_allows_request(session->account)) {
            list_remove(&session->turn.node);
            session_await_turn(session);
        }
    }
    if (list_empty(&throttled))
        uv_timer_stop(&throttle_timer);
}

static bool session_admits(void *context)
{
    struct session *session = context;
    bool has_turn = session->has_turn;
    bool within_rate = session->admin || pacing_allows_request(session->account);
    session->has_turn = false;
    if (within_rate && (has_turn || pacing_allows(session->account)))
        return true;
    session_hold(session);
    service_hold();
    if (within_rate) {
        session_await_turn(session);
        return false;
    }
    if (list_empty(&throttled))
        uv_timer_start(&throttle_timer, on_throttle_over, THROTTLE_MS, THROTTLE_MS);
    list_append(&throttled, &session->turn.node);
    return false;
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
    uv_poll_stop(poll);
    framed_socket_stop_input(session->connection);
}

static void session_watch_process(struct session *session)
{
    session->pidfd = (int)syscall(SYS_pidfd_open, session->pid, 0);
    if (session->pidfd >= 0 && uv_poll_init(&service.loop, &session->exit_watch, session->pidfd))
        close_fd(&session->pidfd);
    if (session->pidfd >= 0)
        uv_poll_start(&session->exit_watch, UV_READABLE, on_process_exit);
}

static struct session *session_new(int socket, bool admin)
{
    static const struct framed_socket_handler handler = {
        &colld__rpc__descriptor, on_message,           on_lost,
        .most_unsent = 16 * MIB, .fds = FDS_OF_MEMORY, .admits = session_admits};
    struct ucred credentials;
    struct session *session = calloc(1, sizeof *session);
    if (!session || getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials,
                               &(socklen_t){sizeof credentials})) {
        free(session);
        close(socket);
        return NULL;
    }
    *session = (struct session){.id = ++last_id,
                                .user = credentials.uid,
                                .pid = credentials.pid,
                                .admin = admin,
                                .holders = 1};
    session->account = account_of(credentials.uid);
    if (session->account)
        session->connection = framed_socket_new(&service.loop, socket, &handler, session);
    else
        close(socket);
    if (!session->connection) {
        free(session);
        return NULL;
    }
    framed_socket_charge(session->connection, admin ? NULL : session->account);
    list_init(&session->memberships);
    list_init(&session->regions);
    list_append(&sessions, &session->node);
    session_watch_process(session);
    session_count++;
    siblings_touch();
    return session;
}

static void session_admit(int socket, bool is_outdated)
{
    /* Callers that gave up on a stopped daemon must not use up the quota of those that wait. */
    if (poll(&(struct pollfd){.fd = socket}, 1, 0) > 0) {
        close(socket);
        return;
    }
    struct error err;
    struct session *session = session_new(socket, false);
    if (!session)
        return;
    session->is_outdated = is_outdated;
    if (session_count > MAX_SESSIONS)
        session_expel(session, COLL_ERR_LIMIT, "there are too many clients");
    else if ((charge_take(&session->charge, session->account, QUOTA_CONNECTIONS, 1, &err) ||
              charge_take(&session->for_fds, session->account, QUOTA_DESCRIPTORS, SESSION_FDS,
                          &err)))
        session_expel(session, err.status, err.text);
}

void session_accept(int socket)
{
    session_admit(socket, false);
}

void session_accept_outdated(int socket)
{
    session_admit(socket, true);
}

void session_accept_admin(int socket)
{
    session_new(socket, true);
}

struct session *session_adopt(int socket)
{
    struct session *session = session_new(socket, false);
    if (!session)
        return NULL;
    session->is_adopted = true;
    charge_adopt(&session->charge, session->account, QUOTA_CONNECTIONS, 1);
    charge_adopt(&session->for_fds, session->account, QUOTA_DESCRIPTORS, SESSION_FDS);
    session_welcome(session, MOVED_ID, this_release.client_protocol);
    return session;
}
