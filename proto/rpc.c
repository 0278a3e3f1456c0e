#include "proto/rpc.h"

#include "base/variable.h"
#include "proto/limits.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#define DEFAULT_SILENCE_MS 5000
#define LEAST_SILENCE_MS 100
#define LONGEST_PULSE_INTERVAL (500 * MILLISECOND)
#define FEWEST_PULSES 10

struct asker {
    struct list node;
    uint64_t id;
    struct answer answer;
};

void answer_clear(struct answer *answer)
{
    if (answer->reply)
        colld__reply__free_unpacked(answer->reply, NULL);
    answer->reply = NULL;
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        close_fd(&answer->fds[i]);
}

coll_status dial_lost(const struct dial *dial, struct fault *fault)
{
    if (dial->silent)
        return fault_set(fault, COLL_ERR_DAEMON,
                         "colld at %s has stopped answering: see `systemctl status colld`, and "
                         "connect again once it is back",
                         dial->path);
    return fault_set(fault, COLL_ERR_DAEMON,
                     "lost colld at %s: see `systemctl status colld`, and connect again once it "
                     "is back",
                     dial->path);
}

/* After a broken or missing frame nothing more can be trusted, so everyone learns of it. */
static coll_status dial_break(struct dial *dial, struct fault *fault)
{
    shutdown(dial->socket, SHUT_RDWR);
    return dial_lost(dial, fault);
}

static coll_status dial_wait(struct dial *dial, short events, uint64_t deadline,
                             struct fault *fault)
{
    uint64_t now = clock_now();
    if (now >= deadline)
        return fault_set(fault, COLL_ERR_DAEMON,
                         "colld at %s does not answer: see `systemctl status colld`", dial->path);
    struct timespec timeout = timespec_from(deadline - now);
    ppoll(&(struct pollfd){.fd = dial->socket, .events = events}, 1, &timeout, NULL);
    return COLL_OK;
}

static coll_status dial_write(struct dial *dial, const uint8_t *frame, size_t size,
                              struct fault *fault)
{
    uint64_t missed = 0;
    for (size_t sent = 0; sent < size;) {
        ssize_t result = frame_send(dial->socket, frame + sent, size - sent, NULL, 0);
        if (result >= 0) {
            sent += (size_t)result;
            missed = 0;
            continue;
        }
        if (errno != EAGAIN && errno != EINTR)
            return dial_break(dial, fault);
        if (missed > dial->pulses_allowed) {
            dial->silent = true;
            return dial_break(dial, fault);
        }
        uint64_t until = clock_now() + dial->pulse_interval;
        dial_wait(dial, POLLOUT, until, fault);
        missed += clock_now() >= until;
    }
    return COLL_OK;
}

coll_status dial_tell(struct dial *dial, const Colld__Ask *ask, struct fault *fault)
{
    uint8_t small[512];
    size_t size = frame_size(&ask->base);
    CLEANUP(free_pointer) uint8_t *large = size > sizeof small ? malloc(size) : NULL;
    if (size > sizeof small && !large)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory for a message to colld");
    frame_pack(&ask->base, large ? large : small);
    pthread_mutex_lock(&dial->write_lock);
    coll_status status = dial_write(dial, large ? large : small, size, fault);
    pthread_mutex_unlock(&dial->write_lock);
    return status;
}

/* Reads no further than the current frame, so that descriptors stay with theirs. */
static coll_status dial_read(struct dial *dial, uint64_t deadline, struct answer *answer,
                             struct fault *fault)
{
    for (;;) {
        bool in_header = dial->received < FRAME_HEADER_BYTES;
        size_t size = in_header ? 0 : frame_payload_size(dial->header);
        if (!in_header && !dial->payload)
            dial->payload = size <= MAX_REPLY_BYTES ? malloc(size + 1) : NULL;
        if (!in_header && !dial->payload)
            return dial_break(dial, fault);
        size_t missing = FRAME_HEADER_BYTES + size - dial->received;
        if (!missing)
            break;
        uint8_t *to = in_header ? dial->header + dial->received : dial->payload + size - missing;
        ssize_t result = frame_receive(dial->socket, to, missing, dial->fds);
        if (result > 0)
            dial->received += (size_t)result;
        else if (result == 0 || (errno != EAGAIN && errno != EINTR))
            return dial_break(dial, fault);
        else if (dial_wait(dial, POLLIN, deadline, fault))
            return fault->status;
    }
    answer->reply = colld__reply__unpack(NULL, dial->received - FRAME_HEADER_BYTES, dial->payload);
    for (int i = 0; i < FRAME_MAX_FDS; i++) {
        answer->fds[i] = dial->fds[i];
        dial->fds[i] = -1;
    }
    free(dial->payload);
    dial->payload = NULL;
    dial->received = 0;
    return answer->reply ? COLL_OK : dial_break(dial, fault);
}

/* Called and returns with the lock held. */
static coll_status dial_read_for_all(struct dial *dial, uint64_t deadline, struct fault *fault)
{
    CLEANUP(answer_clear) struct answer answer = ANSWER_INIT;
    dial->reading = true;
    pthread_mutex_unlock(&dial->lock);
    coll_status status = dial_read(dial, deadline, &answer, fault);
    pthread_mutex_lock(&dial->lock);
    dial->reading = false;
    dial->pulse_sent &= !answer.reply;
    pthread_cond_broadcast(&dial->changed);
    list_for_each(struct asker, asker, &dial->askers, node) {
        /* A reply without an id is the daemon's last word, such as why it turns us away. */
        if (answer.reply && !asker->answer.reply &&
            (answer.reply->id == asker->id || !answer.reply->id)) {
            asker->answer = answer;
            answer = (struct answer)ANSWER_INIT;
        }
    }
    return status;
}

/* A frame this small is sent whole or not at all. A full socket counts as silence. */
static void dial_send_pulse(struct dial *dial)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = "pulse";
    Colld__Ask ask = COLLD__ASK__INIT;
    ask.id = ++dial->last_id;
    ask.body_case = COLLD__ASK__BODY_QUERY;
    ask.query = &query;
    uint8_t frame[64];
    frame_pack(&ask.base, frame);
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    soon = timespec_from((uint64_t)soon.tv_sec * SECOND + (uint64_t)soon.tv_nsec +
                         dial->pulse_interval / 8);
    if (pthread_mutex_timedlock(&dial->write_lock, &soon))
        return;
    frame_send(dial->socket, frame, frame_size(&ask.base), NULL, 0);
    pthread_mutex_unlock(&dial->write_lock);
}

/*
 * Called and returns with the lock held. Silence is counted in pulses, not timed, so that a process
 * that was itself stopped blames nobody.
 */
static void dial_pulse(struct dial *dial)
{
    uint64_t now = clock_now();
    if (now < dial->pulse_due)
        return;
    dial->pulse_due = now + dial->pulse_interval - dial->pulse_interval / 16;
    struct fault ignored;
    while (!dial->reading && !dial_read_for_all(dial, 0, &ignored))
        continue;
    dial->missed_pulses = dial->pulse_sent ? dial->missed_pulses + 1 : 0;
    if (dial->missed_pulses < dial->pulses_allowed) {
        dial->pulse_sent = true;
        dial_send_pulse(dial);
        return;
    }
    dial->silent = true;
    shutdown(dial->socket, SHUT_RDWR);
}

void dial_take_pulse(struct dial *dial)
{
    pthread_mutex_lock(&dial->lock);
    dial_pulse(dial);
    pthread_mutex_unlock(&dial->lock);
}

static coll_status dial_await(struct dial *dial, struct asker *asker, uint64_t deadline,
                              struct fault *fault)
{
    while (!asker->answer.reply) {
        uint64_t until = min_u64(deadline, clock_now() + dial->pulse_interval);
        struct timespec time = timespec_from(until);
        coll_status status = COLL_OK;
        if (!dial->reading)
            status = dial_read_for_all(dial, until, fault);
        else if (pthread_cond_clockwait(&dial->changed, &dial->lock, CLOCK_MONOTONIC, &time))
            status = dial_wait(dial, 0, until, fault);
        if (!status || asker->answer.reply)
            continue;
        if (until == deadline || clock_now() < until)
            return status;
        dial_pulse(dial);
    }
    return COLL_OK;
}

coll_status dial_ask(struct dial *dial, Colld__Ask *ask, uint64_t timeout,
                     Colld__Reply__BodyCase expected, struct answer *answer, struct fault *fault)
{
    struct asker asker = {.answer = ANSWER_INIT};
    pthread_mutex_lock(&dial->lock);
    ask->id = asker.id = ++dial->last_id;
    list_append(&dial->askers, &asker.node);
    pthread_mutex_unlock(&dial->lock);

    coll_status status = dial_tell(dial, ask, fault);

    pthread_mutex_lock(&dial->lock);
    if (status != COLL_ERR_NO_MEMORY) /* A daemon that hung up may have said why first. */
        status = dial_await(dial, &asker, status ? 0 : clock_now() + timeout, fault);
    list_remove(&asker.node);
    pthread_mutex_unlock(&dial->lock);

    const Colld__Reply *reply = asker.answer.reply;
    if (!status && reply->status)
        status = fault_set(fault, (coll_status)reply->status, "%s", reply->text);
    else if (!status && reply->body_case != expected)
        status = fault_set(fault, COLL_ERR_DAEMON, "colld at %s sent a wrong reply", dial->path);
    if (!status && answer)
        *answer = asker.answer;
    else
        answer_clear(&asker.answer);
    return status;
}

static coll_status dial_connect(struct dial *dial, struct fault *fault)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, dial->path, sizeof address.sun_path);
    /* Bounds connect(), which waits while the daemon's backlog is full. */
    struct timeval timeout = {.tv_sec = DIAL_TIMEOUT / SECOND};
    dial->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int result = dial->socket;
    if (result >= 0)
        result = setsockopt(dial->socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    while (result >= 0 && connect(dial->socket, (struct sockaddr *)&address, sizeof address))
        result = errno == EINTR ? 0 : -1;
    if (result >= 0)
        return COLL_OK;
    return fault_set(fault, COLL_ERR_DAEMON,
                     "cannot reach colld at %s (%s): run `systemctl start colld`, or start the "
                     "job with colld-run",
                     dial->path, strerror(errno));
}

static coll_status dial_read_patience(struct dial *dial, struct fault *fault)
{
    uint64_t silence_ms = DEFAULT_SILENCE_MS;
    if (variable_milliseconds("COLL_DAEMON_TIMEOUT_MS", LEAST_SILENCE_MS, &silence_ms, fault))
        return fault->status;
    uint64_t silence = min_u64(silence_ms, MAX_TIMEOUT_MS) * MILLISECOND;
    dial->pulse_interval = min_u64(silence / FEWEST_PULSES, LONGEST_PULSE_INTERVAL);
    /* One interval passes before the first pulse, and one is left for the news to spread. */
    dial->pulses_allowed = silence / dial->pulse_interval - 2;
    return COLL_OK;
}

coll_status dial_open(struct dial *dial, const char *path, struct fault *fault)
{
    *dial = (struct dial){.socket = -1,
                          .daemon = -1,
                          .write_lock = PTHREAD_MUTEX_INITIALIZER,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .fds = {-1, -1}};
    list_init(&dial->askers);
    if (!path) {
        path = secure_getenv("COLLD_SOCKET");
        path = path && *path ? path : DEFAULT_SOCKET;
    }
    if (!*path || strlen(path) >= sizeof dial->path)
        return fault_set(fault, COLL_ERR_INVALID, "the socket path must have 1 to %zu bytes: '%s'",
                         sizeof dial->path - 1, path);
    memcpy(dial->path, path, strlen(path) + 1);
    if (dial_read_patience(dial, fault) || dial_connect(dial, fault))
        return fault->status;

    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.protocol = CLIENT_PROTOCOL;
    hello.version = COLLD_VERSION;
    Colld__Ask ask = COLLD__ASK__INIT;
    ask.body_case = COLLD__ASK__BODY_HELLO;
    ask.hello = &hello;
    CLEANUP(answer_clear) struct answer answer = ANSWER_INIT;
    coll_status status =
        dial_ask(dial, &ask, DIAL_TIMEOUT, COLLD__REPLY__BODY_HELLO, &answer, fault);
    dial->daemon = answer.fds[0];
    answer.fds[0] = -1;
    return status;
}

bool dial_daemon_has_exited(const struct dial *dial)
{
    return poll(&(struct pollfd){.fd = dial->daemon, .events = POLLIN}, 1, 0) > 0;
}

void dial_close(struct dial *dial)
{
    close_fd(&dial->socket);
    close_fd(&dial->daemon);
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        close_fd(&dial->fds[i]);
    free(dial->payload);
    dial->payload = NULL;
}
