/*
 * Sends and receives length-prefixed protobuf messages on a non-blocking stream socket, and queues
 * what cannot be sent yet. File descriptors can travel with them. A session, a control connection
 * or a sibling owns it, and it runs on the control loop.
 */
#pragma once

#include "daemon/core/quota.h"
#include "proto/frame.h"

#include <uv.h>

struct framed_socket;

struct framed_socket_handler {
    const ProtobufCMessageDescriptor *type;
    void (*message)(void *context, const ProtobufCMessage *message);
    /* why is NULL if the other end just hung up. The handler must close the connection. */
    void (*lost)(void *context, const char *why);
    size_t most_unsent; /* an end that lets more pile up is cut off */
    /*
     * Those of memory are memfds and the GPU driver's. Any other ends the connection, as does one
     * of the driver's that the handler leaves: closing that may take long.
     */
    enum { FDS_NONE, FDS_OF_MEMORY, FDS_ANY } fds;
    /* If set, asked before each message. After a no, nothing is read until it is resumed. */
    bool (*admits)(void *context);
};

/* Takes the socket, also if it returns NULL. Frames are limited to MAX_GREETING_BYTES at first. */
struct framed_socket *framed_socket_new(uv_loop_t *loop, int socket,
                                        const struct framed_socket_handler *handler, void *context);
void framed_socket_allow(struct framed_socket *framed, size_t frame_bytes);
void framed_socket_set_context(struct framed_socket *framed, void *context);

/* From now on the account pays for long messages, and for descriptors that have not been read. */
void framed_socket_charge(struct framed_socket *framed, struct account *account);

/* Goes on with the message that was not admitted. The handler may close the connection meanwhile.
 */
void framed_socket_resume(struct framed_socket *framed);

/* The other end can send no more. lost() follows what it has sent. */
void framed_socket_stop_input(struct framed_socket *framed);

/* Never calls the handler: a failure is reported later, from the loop. */
void framed_socket_send(struct framed_socket *framed, const ProtobufCMessage *message,
                        const int *fds, size_t fd_count);

/* Gives up on it. lost() follows from the loop, with this reason, which must stay valid. */
void framed_socket_break(struct framed_socket *framed, const char *why);

/* Handles all that has already arrived. The handler may close the connection meanwhile. */
void framed_socket_drain(struct framed_socket *framed);

/* Whether something has yet to be sent. */
bool framed_socket_is_behind(const struct framed_socket *framed);

/* Whether the socket is between frames in both directions, so that another process can go on. */
bool framed_socket_is_idle(const struct framed_socket *framed);
int framed_socket_fd(const struct framed_socket *framed);

/* The next descriptor of the message that is being handled, or -1. The caller owns it. */
int framed_socket_take_fd(struct framed_socket *framed);
int framed_socket_take_memfd(struct framed_socket *framed); /* the first, if it is one */

/* Sends what the socket takes now, and then drains. */
void framed_socket_pump(struct framed_socket *framed);

/* No handler runs after this. Takes NULL. */
void framed_socket_close(struct framed_socket *framed);
