#include "daemon/core/sibling.h"

#include "daemon/core/log.h"
#include "daemon/core/state_folder.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/un.h>

#define PREFIX "process-"
#define REVIEW_INTERVAL_MS 100
#define FIRST_REPORT_MS 1000
#define MOST_MESSAGE_BYTES (64 * MIB)

static struct list siblings = {&siblings, &siblings};
static const struct sibling_handler *handler;
static uv_timer_t timer;
static uv_idle_t touched;
static struct listener *listener;
static int listener_folder = -1;
static Colld__Sibling__Report no_report = COLLD__SIBLING__REPORT__INIT;

const struct list *siblings_all(void)
{
    return &siblings;
}

static void on_review(UNUSED uv_timer_t *handle)
{
    if (!siblings_exist() && !service.retired)
        uv_timer_stop(&timer);
    handler->review();
}

static void on_touched(uv_idle_t *idle)
{
    uv_idle_stop(idle);
    uv_timer_start(&timer, on_review, REVIEW_INTERVAL_MS, REVIEW_INTERVAL_MS);
    handler->review();
}

void siblings_touch(void)
{
    if (handler && (siblings_exist() || service.retired))
        uv_idle_start(&touched, on_touched);
}

void siblings_signal(int signal)
{
    list_for_each(struct sibling, sibling, &siblings, node)
        if (!service.retired && sibling->pid > 0 && sibling_serves(sibling))
            kill(sibling->pid, signal);
}

const struct sibling *sibling_newer(uint32_t peer_protocol)
{
    const struct sibling *newest = NULL;
    list_for_each(struct sibling, sibling, &siblings, node)
        if (sibling_serves(sibling) &&
            sibling->report->started > (newest ? newest->report->started : service.started) &&
            (!peer_protocol || sibling->report->peer_protocol == peer_protocol))
            newest = sibling;
    return newest;
}

void sibling_send(struct sibling *sibling, const Colld__Sibling__Message *message, const int *fds,
                  size_t fd_count)
{
    framed_socket_send(sibling->connection, &message->base, fds, fd_count);
}

static void sibling_set_report(struct sibling *sibling, Colld__Sibling__Report *report)
{
    if (sibling->report != &no_report)
        colld__sibling__report__free_unpacked(sibling->report, NULL);
    sibling->report = report;
}

static void sibling_take_report(struct sibling *sibling, const Colld__Sibling__Report *report)
{
    CLEANUP(free_pointer) uint8_t *bytes = malloc(colld__sibling__report__get_packed_size(report));
    Colld__Sibling__Report *copy =
        bytes ? colld__sibling__report__unpack(NULL, colld__sibling__report__pack(report, bytes),
                                               bytes)
              : NULL;
    if (!copy)
        return;
    sibling_set_report(sibling, copy);
    handler->reported(sibling);
    handler->review();
    Colld__Sibling__Message seen = COLLD__SIBLING__MESSAGE__INIT;
    seen.body_case = SIBLING_BODY(SEEN);
    seen.seen = report->serial;
    sibling_send(sibling, &seen, NULL, 0);
}

static void on_message(void *context, const ProtobufCMessage *base)
{
    struct sibling *sibling = context;
    const Colld__Sibling__Message *message = (const void *)base;
    sibling->heard = clock_now();
    if (message->body_case == SIBLING_BODY(REPORT)) {
        sibling_take_report(sibling, message->report);
    } else if (message->body_case == SIBLING_BODY(SEEN)) {
        sibling->seen = message->seen;
        siblings_touch();
    } else if (message->body_case == SIBLING_BODY(METRICS)) {
        free(sibling->metrics);
        sibling->metrics = strdup(message->metrics);
    } else {
        handler->message(sibling, message);
    }
}

static void sibling_free(struct sibling *sibling)
{
    list_remove(&sibling->node);
    framed_socket_close(sibling->connection);
    handler->ended(sibling);
    sibling_set_report(sibling, NULL);
    free(sibling->metrics);
    free(sibling);
}

static void on_lost(void *context, const char *why)
{
    struct sibling *sibling = context;
    if (sibling_serves(sibling))
        log_line(LOG_WARNING, "lost this daemon's process %d: %s", sibling->pid,
                 why ? why : "it has ended");
    siblings_touch();
    sibling_free(sibling);
}

/* Takes the socket. NULL unless the other end runs as the same user. */
static struct sibling *sibling_new(int socket)
{
    static const struct framed_socket_handler frames = {.type =
                                                            &colld__sibling__message__descriptor,
                                                        .message = on_message,
                                                        .lost = on_lost,
                                                        .most_unsent = 1024 * MIB,
                                                        .fds = FDS_ANY};
    struct ucred peer;
    struct sibling *sibling = calloc(1, sizeof *sibling);
    if (!sibling || getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) ||
        peer.uid != geteuid())
        close(socket);
    else if ((sibling->connection = framed_socket_new(&service.loop, socket, &frames, sibling))) {
        framed_socket_allow(sibling->connection, MOST_MESSAGE_BYTES);
        sibling->pid = peer.pid;
        sibling->report = &no_report;
        list_init(&sibling->regions);
        list_append(&siblings, &sibling->node);
        siblings_touch();
        return sibling;
    }
    free(sibling);
    return NULL;
}

static void on_accepted(int socket)
{
    sibling_new(socket);
}

/* The folder's own path may be too long for a socket. */
static struct sockaddr_un address_in(int folder, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%.64s", folder, name);
    return address;
}

coll_status siblings_listen(struct error *err)
{
    char name[32];
    snprintf(name, sizeof name, PREFIX "%016llx", (unsigned long long)service.id);
    *err = out_of_memory;
    if ((listener = calloc(1, sizeof *listener)) &&
        (listener_folder = state_folder_open(STATE_UNTIL_REBOOT, true, err)) >= 0 &&
        !listener_open_unix(listener, &service.loop, address_in(listener_folder, name).sun_path,
                            0600, on_accepted, err))
        return COLL_OK;
    siblings_stop_listening();
    return err->status;
}

void siblings_stop_listening(void)
{
    listener_free(listener);
    listener = NULL;
    close_fd(&listener_folder);
}

static void sibling_connect(int folder, const char *name, UNUSED void *context)
{
    struct sockaddr_un address = address_in(folder, name);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address)) {
        if (errno == ECONNREFUSED)
            unlinkat(folder, name, 0);
        close_fd(&fd);
        return;
    }
    struct sibling *sibling = sibling_new(fd);
    if (sibling && poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, FIRST_REPORT_MS) > 0)
        framed_socket_drain(sibling->connection);
}

void siblings_open(const struct sibling_handler *given)
{
    handler = given;
    uv_timer_init(&service.loop, &timer);
    uv_idle_init(&service.loop, &touched);
    state_folder_visit(STATE_UNTIL_REBOOT, PREFIX, sibling_connect, NULL);
}

void siblings_close(void)
{
    if (!handler)
        return;
    siblings_stop_listening();
    list_for_each(struct sibling, sibling, &siblings, node)
        sibling_free(sibling);
    uv_close((uv_handle_t *)&timer, NULL);
    uv_close((uv_handle_t *)&touched, NULL);
    handler = NULL;
}
