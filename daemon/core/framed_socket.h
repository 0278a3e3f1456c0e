/* Frames over a non-blocking stream socket. Descriptors go out but are never taken in. */
#pragma once

#include "proto/frame.h"

#include <uv.h>

struct connection;

struct connection_handler {
    const ProtobufCMessageDescriptor *type;
    void (*message)(void *context, const ProtobufCMessage *message);
    /* why is NULL if the other end just hung up. The handler must close the connection. */
    void (*lost)(void *context, const char *why);
    size_t most_unsent; /* an end that lets more pile up is cut off */
};

/* Takes the socket, also if it returns NULL. Frames are limited to MAX_GREETING_BYTES at first. */
struct connection *connection_new(uv_loop_t *loop, int socket,
                                  const struct connection_handler *handler, void *context);
void connection_allow(struct connection *connection, size_t frame_bytes);

/* Never calls the handler: a failure is reported later, from the loop. */
void connection_send(struct connection *connection, const ProtobufCMessage *message, const int *fds,
                     size_t fd_count);

/* Gives up on it. lost() follows from the loop, with this reason, which must stay valid. */
void connection_break(struct connection *connection, const char *why);

/* Handles all that has already arrived. The handler may close the connection meanwhile. */
void connection_drain(struct connection *connection);

/* Whether something has yet to be sent. */
bool connection_is_behind(const struct connection *connection);

/* Sends what the socket takes now, and then drains. */
void connection_pump(struct connection *connection);

/* No handler runs after this. Takes NULL. */
void connection_close(struct connection *connection);
