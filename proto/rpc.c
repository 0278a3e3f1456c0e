#include "proto/rpc.h"

#include "base/variable.h"
#include "proto/limits.h"
#include "proto/release.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#define DEFAULT_SILENCE_MS 5000
#define LEAST_SILENCE_MS 100
#define LONGEST_HEARTBEAT_INTERVAL (500 * MILLISECOND)
#define FEWEST_HEARTBEATS 10

struct caller {
    struct list node;
    uint64_t id;
    int fd;                        /* to send, or -1 */
    const _Atomic bool *cancelled; /* or NULL */
    struct rpc_reply response;
};

void rpc_reply_clear(struct rpc_reply *response)
{
    if (response->reply)
        colld__reply__free_unpacked(response->reply, NULL);
    response->reply = NULL;
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        close_fd(&response->fds[i]);
}

coll_status rpc_lost(const struct rpc_client *rpc, struct error *err)
{
    if (rpc->silent)
        return error_set(err, COLL_ERR_DAEMON,
                         "colld at %s has stopped answering: see `systemctl status colld`, and "
                         "connect again once it is back",
                         rpc->path);
    return error_set(err, COLL_ERR_DAEMON,
                     "lost colld at %s: see `systemctl status colld`, and connect again once it "
                     "is back",
                     rpc->path);
}

/* After a broken or missing frame nothing more can be trusted, so everyone learns of it. */
static coll_status rpc_break(struct rpc_client *rpc, struct error *err)
{
    shutdown(rpc->socket, SHUT_RDWR);
    return rpc_lost(rpc, err);
}

static coll_status rpc_wait(struct rpc_client *rpc, short events, uint64_t deadline,
                            struct error *err)
{
    uint64_t now = clock_now();
    if (now >= deadline)
        return error_set(err, COLL_ERR_DAEMON,
                         "colld at %s does not answer: see `systemctl status colld`", rpc->path);
    struct timespec timeout = timespec_from(deadline - now);
    ppoll(&(struct pollfd){.fd = rpc->socket, .events = events}, 1, &timeout, NULL);
    return COLL_OK;
}

static coll_status rpc_write(struct rpc_client *rpc, const uint8_t *frame, size_t size, int fd,
                             struct error *err)
{
    uint64_t missed = 0;
    for (size_t sent = 0; sent < size;) {
        ssize_t result = frame_send(rpc->socket, frame + sent, size - sent, &fd, fd >= 0 && !sent);
        if (result >= 0) {
            sent += (size_t)result;
            missed = 0;
            continue;
        }
        if (errno != EAGAIN && errno != EINTR)
            return rpc_break(rpc, err);
        if (missed > rpc->heartbeats_allowed) {
            rpc->silent = true;
            return rpc_break(rpc, err);
        }
        uint64_t until = clock_now() + rpc->heartbeat_interval;
        rpc_wait(rpc, POLLOUT, until, err);
        missed += clock_now() >= until;
    }
    return COLL_OK;
}

static coll_status rpc_send_with_fd(struct rpc_client *rpc, const Colld__Rpc *message, int fd,
                                    struct error *err)
{
    uint8_t small[512];
    size_t size = frame_size(&message->base);
    CLEANUP(free_pointer) uint8_t *large = size > sizeof small ? malloc(size) : NULL;
    if (size > sizeof small && !large)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for a message to colld");
    frame_pack(&message->base, large ? large : small);
    pthread_mutex_lock(&rpc->write_lock);
    coll_status status = rpc_write(rpc, large ? large : small, size, fd, err);
    pthread_mutex_unlock(&rpc->write_lock);
    return status;
}

coll_status rpc_send(struct rpc_client *rpc, const Colld__Rpc *message, struct error *err)
{
    return rpc_send_with_fd(rpc, message, -1, err);
}

/* Reads no further than the current frame, so that descriptors stay with theirs. */
static coll_status rpc_read(struct rpc_client *rpc, uint64_t deadline, struct rpc_reply *response,
                            struct error *err)
{
    for (;;) {
        bool in_header = rpc->received < FRAME_HEADER_BYTES;
        size_t size = in_header ? 0 : frame_payload_size(rpc->header);
        if (!in_header && !rpc->payload)
            rpc->payload = size <= MAX_REPLY_BYTES ? malloc(size + 1) : NULL;
        if (!in_header && !rpc->payload)
            return rpc_break(rpc, err);
        size_t missing = FRAME_HEADER_BYTES + size - rpc->received;
        if (!missing)
            break;
        uint8_t *to = in_header ? rpc->header + rpc->received : rpc->payload + size - missing;
        ssize_t result = frame_receive(rpc->socket, to, missing, rpc->fds);
        if (result > 0)
            rpc->received += (size_t)result;
        else if (result == 0 || (errno != EAGAIN && errno != EINTR))
            return rpc_break(rpc, err);
        else if (rpc_wait(rpc, POLLIN, deadline, err))
            return err->status;
    }
    response->generation = rpc->generation;
    response->reply = colld__reply__unpack(NULL, rpc->received - FRAME_HEADER_BYTES, rpc->payload);
    for (int i = 0; i < FRAME_MAX_FDS; i++) {
        response->fds[i] = rpc->fds[i];
        rpc->fds[i] = -1;
    }
    free(rpc->payload);
    rpc->payload = NULL;
    rpc->received = 0;
    return response->reply ? COLL_OK : rpc_break(rpc, err);
}

/* Called and returns with the lock held. */
static coll_status rpc_read_for_all(struct rpc_client *rpc, uint64_t deadline, struct error *err)
{
    CLEANUP(rpc_reply_clear) struct rpc_reply response = RPC_REPLY_INIT;
    rpc->reading = true;
    pthread_mutex_unlock(&rpc->lock);
    coll_status status = rpc_read(rpc, deadline, &response, err);
    pthread_mutex_lock(&rpc->lock);
    rpc->reading = false;
    rpc->heartbeat_sent &= !response.reply;
    if (response.reply && response.reply->id == MOVED_ID && rpc->daemon >= 0 &&
        dup3(response.fds[0], rpc->daemon, O_CLOEXEC) < 0)
        status = rpc_break(rpc, err);
    pthread_cond_broadcast(&rpc->changed);
    list_for_each(struct caller, caller, &rpc->callers, node) {
        /* A reply without an id is the daemon's last word, such as why it turns us away. */
        if (response.reply && !caller->response.reply &&
            (response.reply->id == caller->id || !response.reply->id)) {
            caller->response = response;
            response = (struct rpc_reply)RPC_REPLY_INIT;
        }
    }
    return status;
}

/* A frame this small is sent whole or not at all. A full socket counts as silence. */
static void rpc_send_heartbeat(struct rpc_client *rpc)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = "heartbeat";
    Colld__Rpc message = COLLD__RPC__INIT;
    message.id = ++rpc->last_id;
    message.body_case = COLLD__RPC__BODY_QUERY;
    message.query = &query;
    uint8_t frame[64];
    frame_pack(&message.base, frame);
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    soon = timespec_from((uint64_t)soon.tv_sec * SECOND + (uint64_t)soon.tv_nsec +
                         rpc->heartbeat_interval / 8);
    if (pthread_mutex_timedlock(&rpc->write_lock, &soon))
        return;
    frame_send(rpc->socket, frame, frame_size(&message.base), NULL, 0);
    pthread_mutex_unlock(&rpc->write_lock);
}

/*
 * Called and returns with the lock held. Silence is counted in heartbeats, not timed, so that a
 * process that was itself stopped blames nobody.
 */
static void rpc_heartbeat_if_due(struct rpc_client *rpc)
{
    uint64_t now = clock_now();
    if (now < rpc->heartbeat_due)
        return;
    rpc->heartbeat_due = now + rpc->heartbeat_interval - rpc->heartbeat_interval / 16;
    struct error ignored;
    while (!rpc->reading && !rpc_read_for_all(rpc, 0, &ignored))
        continue;
    if (rpc_is_broken(rpc)) /* That daemon is not silent, but gone. */
        return;
    rpc->missed_heartbeats = rpc->heartbeat_sent ? rpc->missed_heartbeats + 1 : 0;
    if (rpc->missed_heartbeats < rpc->heartbeats_allowed) {
        rpc->heartbeat_sent = true;
        rpc_send_heartbeat(rpc);
        return;
    }
    rpc->silent = true;
    shutdown(rpc->socket, SHUT_RDWR);
}

void rpc_heartbeat(struct rpc_client *rpc)
{
    pthread_mutex_lock(&rpc->lock);
    rpc_heartbeat_if_due(rpc);
    pthread_mutex_unlock(&rpc->lock);
}

static coll_status rpc_await(struct rpc_client *rpc, struct caller *caller, uint64_t deadline,
                             struct error *err)
{
    while (!caller->response.reply) {
        uint64_t until = min_u64(deadline, clock_now() + rpc->heartbeat_interval);
        struct timespec time = timespec_from(until);
        coll_status status = COLL_OK;
        if (!rpc->reading)
            status = rpc_read_for_all(rpc, until, err);
        else if (pthread_cond_clockwait(&rpc->changed, &rpc->lock, CLOCK_MONOTONIC, &time))
            status = rpc_wait(rpc, 0, until, err);
        if (!status || caller->response.reply)
            continue;
        if (until == deadline || clock_now() < until)
            return status;
        rpc_heartbeat_if_due(rpc);
    }
    return COLL_OK;
}

void rpc_cancel(struct rpc_client *rpc, const _Atomic bool *cancelled)
{
    Colld__Cancel cancel = COLLD__CANCEL__INIT;
    pthread_mutex_lock(&rpc->lock);
    list_for_each(struct caller, caller, &rpc->callers, node)
        if (caller->cancelled == cancelled)
            cancel.id = caller->id;
    pthread_mutex_unlock(&rpc->lock);
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = COLLD__RPC__BODY_CANCEL;
    message.cancel = &cancel;
    if (cancel.id)
        rpc_send(rpc, &message, &(struct error){0});
}

static coll_status rpc_exchange(struct rpc_client *rpc, Colld__Rpc *message, struct caller caller,
                                uint64_t timeout, Colld__Reply__BodyCase expected,
                                struct rpc_reply *response, struct error *err)
{
    caller.response = (struct rpc_reply)RPC_REPLY_INIT;
    pthread_mutex_lock(&rpc->lock);
    message->id = caller.id = ++rpc->last_id;
    list_append(&rpc->callers, &caller.node);
    pthread_mutex_unlock(&rpc->lock);

    coll_status status = rpc_send_with_fd(rpc, message, caller.fd, err);
    if (caller.cancelled && *caller.cancelled) /* The other thread may have been too early. */
        rpc_cancel(rpc, caller.cancelled);

    pthread_mutex_lock(&rpc->lock);
    if (status != COLL_ERR_NO_MEMORY) /* A daemon that hung up may have said why first. */
        status = rpc_await(rpc, &caller, status ? 0 : clock_now() + timeout, err);
    list_remove(&caller.node);
    pthread_mutex_unlock(&rpc->lock);

    const Colld__Reply *reply = caller.response.reply;
    if (!status && reply->status)
        status = error_set(err, (coll_status)reply->status, "%s", reply->text);
    else if (!status && reply->body_case != expected)
        status = error_set(err, COLL_ERR_DAEMON, "colld at %s sent a wrong reply", rpc->path);
    if (!status && response)
        *response = caller.response;
    else
        rpc_reply_clear(&caller.response);
    return status;
}

coll_status rpc_call(struct rpc_client *rpc, Colld__Rpc *message, uint64_t timeout,
                     Colld__Reply__BodyCase expected, struct rpc_reply *response, struct error *err)
{
    return rpc_call_cancellable(rpc, message, timeout, NULL, expected, response, err);
}

coll_status rpc_call_cancellable(struct rpc_client *rpc, Colld__Rpc *message, uint64_t timeout,
                                 const _Atomic bool *cancelled, Colld__Reply__BodyCase expected,
                                 struct rpc_reply *response, struct error *err)
{
    return rpc_exchange(rpc, message, (struct caller){.fd = -1, .cancelled = cancelled}, timeout,
                        expected, response, err);
}

coll_status rpc_call_with_fd(struct rpc_client *rpc, Colld__Rpc *message, int fd, uint64_t timeout,
                             Colld__Reply__BodyCase expected, struct rpc_reply *response,
                             struct error *err)
{
    return rpc_exchange(rpc, message, (struct caller){.fd = fd}, timeout, expected, response, err);
}

static coll_status rpc_connect(struct rpc_client *rpc, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, rpc->path, sizeof address.sun_path);
    /* Bounds connect(), which waits while the daemon's backlog is full. */
    struct timeval timeout = {.tv_sec = RPC_TIMEOUT / SECOND};
    rpc->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int result = rpc->socket;
    if (result >= 0)
        result = setsockopt(rpc->socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    while (result >= 0 && connect(rpc->socket, (struct sockaddr *)&address, sizeof address))
        result = errno == EINTR ? 0 : -1;
    if (result >= 0)
        return COLL_OK;
    return error_set(err, COLL_ERR_DAEMON,
                     "cannot reach colld at %s (%s): run `systemctl start colld`, or start the "
                     "job with colld-run",
                     rpc->path, strerror(errno));
}

static coll_status rpc_configure_heartbeat(struct rpc_client *rpc, struct error *err)
{
    uint64_t silence_ms = DEFAULT_SILENCE_MS;
    if (variable_milliseconds("COLL_DAEMON_TIMEOUT_MS", LEAST_SILENCE_MS, &silence_ms, err))
        return err->status;
    uint64_t silence = min_u64(silence_ms, MAX_TIMEOUT_MS) * MILLISECOND;
    rpc->heartbeat_interval = min_u64(silence / FEWEST_HEARTBEATS, LONGEST_HEARTBEAT_INTERVAL);
    /* One interval passes before the first heartbeat, and one is left for the news to spread. */
    rpc->heartbeats_allowed = silence / rpc->heartbeat_interval - 2;
    return COLL_OK;
}

uint64_t rpc_patience(const struct rpc_client *rpc)
{
    return (rpc->heartbeats_allowed + 2) * rpc->heartbeat_interval;
}

static coll_status rpc_init(struct rpc_client *rpc, const char *path, struct error *err)
{
    *rpc = (struct rpc_client){.socket = -1,
                               .daemon = -1,
                               .write_lock = PTHREAD_MUTEX_INITIALIZER,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .fds = FRAME_NO_FDS};
    pthread_cond_init(&rpc->changed, NULL);
    list_init(&rpc->callers);
    if (!path) {
        path = secure_getenv("COLLD_SOCKET");
        path = path && *path ? path : DEFAULT_SOCKET;
    }
    if (!*path || strlen(path) >= sizeof rpc->path)
        return error_set(err, COLL_ERR_INVALID, "the socket path must have 1 to %zu bytes: '%s'",
                         sizeof rpc->path - 1, path);
    memcpy(rpc->path, path, strlen(path) + 1);
    return COLL_OK;
}

static coll_status rpc_say_hello(struct rpc_client *rpc, Colld__Hello hello,
                                 struct rpc_reply *response, struct error *err)
{
    hello.protocol = this_release.client_protocol;
    hello.version = (char *)this_release.version;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = COLLD__RPC__BODY_HELLO;
    message.hello = &hello;
    coll_status status =
        rpc_call(rpc, &message, RPC_TIMEOUT, COLLD__REPLY__BODY_HELLO, response, err);
    rpc->daemon = response->fds[0];
    response->fds[0] = -1;
    return status;
}

static coll_status rpc_greet(struct rpc_client *rpc, const char *path, Colld__Hello hello,
                             struct rpc_reply *response, struct error *err)
{
    if (rpc_init(rpc, path, err) || rpc_configure_heartbeat(rpc, err) || rpc_connect(rpc, err))
        return err->status;
    return rpc_say_hello(rpc, hello, response, err);
}

coll_status rpc_open(struct rpc_client *rpc, const char *path, struct error *err)
{
    CLEANUP(rpc_reply_clear) struct rpc_reply response = RPC_REPLY_INIT;
    return rpc_greet(rpc, path, (Colld__Hello)COLLD__HELLO__INIT, &response, err);
}

coll_status rpc_open_for_queries(struct rpc_client *rpc, const char *path, uint64_t daemon,
                                 struct rpc_reply *response, struct error *err)
{
    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.only_queries = true;
    hello.daemon = daemon;
    return rpc_greet(rpc, path, hello, response, err);
}

static uid_t rpc_listening_user(const struct rpc_client *rpc)
{
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(rpc->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid;
}

/* It reads no variable, since the application's threads may be setting others. */
coll_status rpc_open_again(struct rpc_client *fresh, const struct rpc_client *broken,
                           uint64_t daemon, struct error *err)
{
    if (rpc_init(fresh, broken->path, err) || rpc_connect(fresh, err))
        return err->status;
    fresh->heartbeat_interval = broken->heartbeat_interval;
    fresh->heartbeats_allowed = broken->heartbeats_allowed;
    uid_t user = rpc_listening_user(fresh);
    if (user && user != geteuid() && user != rpc_listening_user(broken))
        return error_set(err, COLL_ERR_UNSUPPORTED, "another user (%u) now listens at %s", user,
                         fresh->path);
    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.returns = true;
    hello.daemon = daemon;
    CLEANUP(rpc_reply_clear) struct rpc_reply response = RPC_REPLY_INIT;
    coll_status status = rpc_say_hello(fresh, hello, &response, err);
    if (status || response.reply->hello->protocol == this_release.client_protocol)
        return status;
    return error_set(err, COLL_ERR_UNSUPPORTED,
                     "colld at %s is now of release %.32s, which cannot serve this library's %s",
                     fresh->path, response.reply->hello->version, this_release.version);
}

static void rpc_drop_frame(struct rpc_client *rpc)
{
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        close_fd(&rpc->fds[i]);
    free(rpc->payload);
    rpc->payload = NULL;
    rpc->received = 0;
}

coll_status rpc_replace(struct rpc_client *rpc, const struct rpc_client *fresh, struct error *err)
{
    pthread_mutex_lock(&rpc->lock);
    while (rpc->reading || !list_empty(&rpc->callers)) {
        pthread_mutex_unlock(&rpc->lock);
        sched_yield();
        pthread_mutex_lock(&rpc->lock);
    }
    pthread_mutex_lock(&rpc->write_lock);
    rpc_drop_frame(rpc);
    rpc->silent = rpc->heartbeat_sent = false;
    rpc->generation++;
    /* Other threads poll these two without a lock, so their numbers stay. */
    coll_status status =
        dup3(fresh->daemon, rpc->daemon, O_CLOEXEC) < 0 ||
                dup3(fresh->socket, rpc->socket, O_CLOEXEC) < 0
            ? error_set(err, COLL_ERR_NO_MEMORY, "cannot connect again: %s", strerror(errno))
            : COLL_OK;
    pthread_mutex_unlock(&rpc->write_lock);
    pthread_mutex_unlock(&rpc->lock);
    return status;
}

bool rpc_is_broken(const struct rpc_client *rpc)
{
    return poll(&(struct pollfd){.fd = rpc->socket, .events = POLLRDHUP}, 1, 0) > 0;
}

bool rpc_daemon_has_exited(const struct rpc_client *rpc)
{
    return poll(&(struct pollfd){.fd = rpc->daemon, .events = POLLIN}, 1, 0) > 0;
}

void rpc_close(struct rpc_client *rpc)
{
    close_fd(&rpc->socket);
    close_fd(&rpc->daemon);
    rpc_drop_frame(rpc);
}
