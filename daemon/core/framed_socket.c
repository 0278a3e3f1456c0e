#include "daemon/core/framed_socket.h"

#include "base/list.h"
#include "proto/limits.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define READ_BYTES (4 * KIB)
/* Limited, so that one busy socket cannot starve the others. */
#define READS_PER_ITERATION 16
#define READS_TO_DRAIN 4096
/* What an unsent descriptor counts as, against most_unsent. */
#define FD_COST (16 * KIB)
/* So much is never refused, so that a user who has reached a limit can be told. */
#define FREE_BYTES (16 * KIB)
#define FREE_FDS 8
#define NVIDIA_MAJOR 195

struct unsent {
    struct list node;
    int fds[FRAME_MAX_FDS];
    size_t fd_count, cost, size, sent;
    uint8_t bytes[];
};

struct framed_socket {
    uv_poll_t poll;
    int socket;
    const struct framed_socket_handler *handler; /* NULL once closed */
    void *context;
    const char *broken;
    size_t frame_limit;
    uint8_t *input;
    size_t input_used, input_room;
    int fds[FRAME_MAX_FDS]; /* of the last frame in the input */
    struct list unsent;
    size_t unsent_cost;
    bool paused, handles_last;
    struct account *account;
    struct charge for_bytes, for_fds;
};

static void on_ready(uv_poll_t *poll, int status, int events);

static void framed_socket_watch(struct framed_socket *framed)
{
    uv_poll_start(&framed->poll,
                  (framed->paused ? 0 : UV_READABLE) |
                      (list_empty(&framed->unsent) ? 0 : UV_WRITABLE),
                  on_ready);
}

static bool framed_socket_pay_for_bytes(struct framed_socket *framed, size_t input_room)
{
    size_t bytes = input_room + framed->unsent_cost;
    charge_refund(&framed->for_bytes);
    if (bytes <= FREE_BYTES ||
        !charge_take(&framed->for_bytes, framed->account, QUOTA_BUFFERS, bytes, &(struct error){0}))
        return true;
    framed_socket_break(framed, "its user has too many bytes in unfinished messages");
    return false;
}

/* The kernel counts a descriptor against the sender's limit until the other end has read it. */
static void framed_socket_pay_for_fds(struct framed_socket *framed, size_t more)
{
    int unread = 1;
    if (framed->for_fds.amount && list_empty(&framed->unsent))
        ioctl(framed->socket, SIOCOUTQ, &unread);
    uint64_t count = (unread ? framed->for_fds.amount : 0) + more;
    charge_refund(&framed->for_fds);
    if (!framed->account || !count)
        return;
    if (count <= FREE_FDS || !more)
        charge_adopt(&framed->for_fds, framed->account, QUOTA_DESCRIPTORS, count);
    else if (charge_take(&framed->for_fds, framed->account, QUOTA_DESCRIPTORS, count,
                         &(struct error){0}))
        framed_socket_break(framed, "it does not read the descriptors that it is sent");
}

static void unsent_free(struct framed_socket *framed, struct unsent *unsent)
{
    for (size_t i = 0; i < unsent->fd_count; i++)
        close_fd(&unsent->fds[i]);
    framed->unsent_cost -= unsent->cost;
    list_remove(&unsent->node);
    free(unsent);
}

void framed_socket_break(struct framed_socket *framed, const char *why)
{
    framed->broken = why;
    shutdown(framed->socket, SHUT_RDWR);
}

static void framed_socket_flush(struct framed_socket *framed)
{
    list_for_each(struct unsent, unsent, &framed->unsent, node) {
        ssize_t sent =
            frame_send(framed->socket, unsent->bytes + unsent->sent, unsent->size - unsent->sent,
                       unsent->fds, unsent->sent ? 0 : unsent->fd_count);
        if (sent >= 0)
            unsent->sent += (size_t)sent;
        else if (errno == EPIPE || errno == ECONNRESET)
            unsent->sent = unsent->size; /* What it sent before it hung up still counts. */
        else if (errno != EAGAIN && errno != EINTR)
            framed_socket_break(framed, strerrordesc_np(errno));
        if (unsent->sent < unsent->size)
            break;
        unsent_free(framed, unsent);
    }
}

void framed_socket_send(struct framed_socket *framed, const ProtobufCMessage *message,
                        const int *fds, size_t fd_count)
{
    if (fd_count)
        framed_socket_pay_for_fds(framed, fd_count);
    if (framed->broken)
        return;
    if (framed->unsent_cost > framed->handler->most_unsent) {
        framed_socket_break(framed, "it does not read what it is sent");
        return;
    }
    size_t size = frame_size(message);
    struct unsent *unsent = malloc(sizeof *unsent + size);
    if (!unsent) {
        framed_socket_break(framed, "colld is out of memory");
        return;
    }
    *unsent = (struct unsent){.cost = sizeof *unsent + size + fd_count * FD_COST, .size = size};
    frame_pack(message, unsent->bytes);
    for (; unsent->fd_count < fd_count; unsent->fd_count++)
        if ((unsent->fds[unsent->fd_count] = fcntl(fds[unsent->fd_count], F_DUPFD_CLOEXEC, 0)) < 0)
            framed_socket_break(framed, "colld has too many open files");
    bool first = list_empty(&framed->unsent);
    list_append(&framed->unsent, &unsent->node);
    framed->unsent_cost += unsent->cost;
    if (first && !framed->broken)
        framed_socket_flush(framed);
    if (list_empty(&framed->unsent))
        return;
    framed_socket_pay_for_bytes(framed, framed->input_room);
    if (first)
        framed_socket_watch(framed);
}

static void framed_socket_lose(struct framed_socket *framed, const char *why)
{
    framed->handler->lost(framed->context, framed->broken ? framed->broken : why);
}

int framed_socket_take_fd(struct framed_socket *framed)
{
    int fd = -1;
    for (int i = 0; framed->handles_last && fd < 0 && i < FRAME_MAX_FDS; i++) {
        fd = framed->fds[i];
        framed->fds[i] = -1;
    }
    return fd;
}

struct stray_fd {
    int fd;
    struct charge charge;
};

static void *stray_fd_close(void *argument)
{
    CLEANUP(free_pointer) struct stray_fd *stray = argument;
    close(stray->fd);
    charge_refund(&stray->charge);
    return NULL;
}

/* Closing a client's file may wait for the client, as with FUSE. That costs it a connection. */
static void framed_socket_reject_fd(struct framed_socket *framed, int *fd)
{
    pthread_t thread;
    struct stray_fd *stray = calloc(1, sizeof *stray);
    framed_socket_break(framed, "it sent a descriptor that colld does not take");
    if (stray) {
        stray->fd = *fd;
        if (framed->account)
            charge_adopt(&stray->charge, framed->account, QUOTA_CONNECTIONS, 1);
        if (thread_start(&thread, "colld-close", stray_fd_close, stray))
            stray_fd_close(stray);
        else
            pthread_detach(thread);
        *fd = -1;
    }
}

static bool fd_is_memfd(int fd)
{
    return fcntl(fd, F_GET_SEALS) >= 0;
}

/* fstat() could wait for a client's FUSE. */
static bool fd_is_of_gpu(int fd)
{
    struct statx status;
    return !statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) &&
           S_ISCHR(status.stx_mode) && status.stx_rdev_major == NVIDIA_MAJOR;
}

int framed_socket_take_memfd(struct framed_socket *framed)
{
    return fd_is_memfd(framed->fds[0]) ? framed_socket_take_fd(framed) : -1;
}

static void framed_socket_drop_fds(struct framed_socket *framed)
{
    for (int i = 0; i < FRAME_MAX_FDS; i++) {
        if (framed->fds[i] >= 0 && framed->handler->fds != FDS_ANY && !fd_is_memfd(framed->fds[i]))
            framed_socket_reject_fd(framed, &framed->fds[i]);
        close_fd(&framed->fds[i]);
    }
}

/* Returns the size of the frame that is still incomplete, as far as it is known. */
static size_t framed_socket_dispatch(struct framed_socket *framed)
{
    size_t done = 0, size = 0;
    while (framed->handler && framed->input_used - done >= FRAME_HEADER_BYTES) {
        size = FRAME_HEADER_BYTES + frame_payload_size(framed->input + done);
        if (size > framed->frame_limit) {
            framed_socket_lose(framed, "it sent an oversized message");
            return 0;
        }
        if (size > framed->input_used - done)
            break;
        if (framed->handler->admits && !framed->handler->admits(framed->context)) {
            framed->paused = true;
            framed_socket_watch(framed);
            break;
        }
        framed_socket_pay_for_fds(framed, 0);
        ProtobufCMessage *message =
            protobuf_c_message_unpack(framed->handler->type, NULL, size - FRAME_HEADER_BYTES,
                                      framed->input + done + FRAME_HEADER_BYTES);
        if (!message) {
            framed_socket_lose(framed, "it sent a malformed message");
            return 0;
        }
        framed->handles_last = done + size == framed->input_used;
        framed->handler->message(framed->context, message);
        protobuf_c_message_free_unpacked(message, NULL);
        if (framed->handles_last)
            framed_socket_drop_fds(framed);
        done += size;
        size = 0;
    }
    framed->input_used -= done;
    memmove(framed->input, framed->input + done, framed->input_used);
    return size;
}

/*
 * The kernel ends a read in the frame that brings descriptors; see unix(7). Later reads stop at
 * that frame's end, so it stays the last in the input.
 */
static ssize_t framed_socket_receive(struct framed_socket *framed)
{
    size_t used = framed->input_used, end = framed->input_room;
    if (framed->handler->fds == FDS_NONE)
        return recv(framed->socket, framed->input + used, end - used, MSG_DONTWAIT);
    if (framed->fds[0] >= 0)
        end = FRAME_HEADER_BYTES +
              (used < FRAME_HEADER_BYTES ? 0 : frame_payload_size(framed->input));
    ssize_t got = frame_receive(framed->socket, framed->input + used, end - used, framed->fds);
    for (int i = 0; got > 0 && framed->handler->fds != FDS_ANY && i < FRAME_MAX_FDS; i++)
        if (framed->fds[i] >= 0 && !fd_is_memfd(framed->fds[i]) && !fd_is_of_gpu(framed->fds[i]))
            framed_socket_reject_fd(framed, &framed->fds[i]);
    return got;
}

static void framed_socket_take_input(struct framed_socket *framed)
{
    size_t room = max_u64(framed_socket_dispatch(framed), READ_BYTES);
    if (!framed->handler || framed->paused || room == framed->input_room)
        return;
    uint8_t *input =
        framed_socket_pay_for_bytes(framed, room) ? realloc(framed->input, room) : NULL;
    if (!input) {
        framed_socket_lose(framed, "colld is out of memory");
        return;
    }
    framed->input = input;
    framed->input_room = room;
}

static void framed_socket_read(struct framed_socket *framed, int reads)
{
    while (framed->handler && !framed->paused && reads--) {
        ssize_t got = framed_socket_receive(framed);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (got <= 0 || framed->broken) {
            const char *why = got < 0 && errno != ECONNRESET ? strerror(errno) : NULL;
            framed_socket_lose(framed, framed->input_used ? "it sent half a message" : why);
            return;
        }
        framed->input_used += (size_t)got;
        framed_socket_take_input(framed);
    }
}

void framed_socket_resume(struct framed_socket *framed)
{
    framed->paused = false;
    framed_socket_take_input(framed);
    if (framed->handler && !framed->paused)
        framed_socket_watch(framed);
}

void framed_socket_stop_input(struct framed_socket *framed)
{
    shutdown(framed->socket, SHUT_RD);
}

void framed_socket_drain(struct framed_socket *framed)
{
    framed_socket_read(framed, READS_TO_DRAIN);
}

bool framed_socket_is_behind(const struct framed_socket *framed)
{
    return !list_empty(&framed->unsent);
}

bool framed_socket_is_idle(const struct framed_socket *framed)
{
    return !framed->input_used && !framed->broken && list_empty(&framed->unsent);
}

int framed_socket_fd(const struct framed_socket *framed)
{
    return framed->socket;
}

void framed_socket_pump(struct framed_socket *framed)
{
    framed_socket_flush(framed);
    framed_socket_drain(framed);
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    struct framed_socket *framed = CONTAINER_OF(poll, struct framed_socket, poll);
    if (status < 0) { /* libuv has stopped polling. */
        framed_socket_drain(framed);
        if (framed->handler && !framed->paused)
            framed_socket_lose(framed, NULL);
        return;
    }
    if (events & UV_WRITABLE) {
        framed_socket_flush(framed);
        framed_socket_pay_for_bytes(framed, framed->input_room);
        if (list_empty(&framed->unsent))
            framed_socket_watch(framed);
    }
    if (events & UV_READABLE)
        framed_socket_read(framed, READS_PER_ITERATION);
}

struct framed_socket *framed_socket_new(uv_loop_t *loop, int socket,
                                        const struct framed_socket_handler *handler, void *context)
{
    struct framed_socket *framed = calloc(1, sizeof *framed);
    uint8_t *input = malloc(READ_BYTES);
    if (!framed || !input || uv_poll_init(loop, &framed->poll, socket)) {
        free(framed);
        free(input);
        close(socket);
        return NULL;
    }
    framed->socket = socket;
    framed->handler = handler;
    framed->context = context;
    framed->frame_limit = MAX_GREETING_BYTES;
    framed->input = input;
    framed->input_room = READ_BYTES;
    memset(framed->fds, -1, sizeof framed->fds);
    list_init(&framed->unsent);
    framed_socket_watch(framed);
    return framed;
}

void framed_socket_allow(struct framed_socket *framed, size_t frame_bytes)
{
    framed->frame_limit = frame_bytes;
}

void framed_socket_charge(struct framed_socket *framed, struct account *account)
{
    framed->account = account;
}

void framed_socket_set_context(struct framed_socket *framed, void *context)
{
    framed->context = context;
}

static void on_closed(uv_handle_t *handle)
{
    struct framed_socket *framed = CONTAINER_OF(handle, struct framed_socket, poll);
    list_for_each(struct unsent, unsent, &framed->unsent, node)
        unsent_free(framed, unsent);
    charge_refund(&framed->for_bytes);
    charge_refund(&framed->for_fds);
    free(framed->input);
    free(framed);
}

void framed_socket_close(struct framed_socket *framed)
{
    if (!framed)
        return;
    framed_socket_drop_fds(framed);
    framed->handler = NULL;
    uv_close((uv_handle_t *)&framed->poll, on_closed);
    close_fd(&framed->socket);
}
