/*
 * A listening socket: Unix, TCP, or inherited from systemd or in an upgrade. The caller owns the
 * struct. The control loop accepts connections, and hands each new socket to a callback.
 */
#pragma once

#include "daemon/config/address.h"

#include <uv.h>

struct listener {
    uv_poll_t poll;
    int socket;
    void (*accepted)(int socket); /* NULL unless the daemon listens, in this or a newer process */
    char name[112];
    struct sockaddr_storage address; /* of a TCP socket */
    bool owns_path;
};

/* What systemd passed, or -1. It passes the clients' socket if it passes any. */
struct inherited_sockets {
    int clients, admins;
};

coll_status listener_find_inherited(struct inherited_sockets *sockets, struct error *err);
coll_status listener_inherit(struct listener *listener, uv_loop_t *loop, int socket,
                             void (*accepted)(int socket), struct error *err);

/* Replaces a stale socket. The mode says who may connect. */
coll_status listener_open_unix(struct listener *listener, uv_loop_t *loop, const char *path,
                               mode_t mode, void (*accepted)(int socket), struct error *err);

/* The host "*" stands for all addresses of both families. */
coll_status listener_open_tcp(struct listener *listener, uv_loop_t *loop, const char *address,
                              bool beyond_loopback, void (*accepted)(int socket),
                              struct error *err);

/* Lets go of a socket that a newer process has too. Its name and address stay. */
void listener_hand_over(struct listener *listener);

void listener_close(struct listener *listener);

/* Closes one from calloc(), and frees it once the loop is done with it. Takes NULL. */
void listener_free(struct listener *listener);
