/* The default path of the administration socket, on which the daemon and colld-ctl must agree. */
#pragma once

#include "proto/limits.h"

#include <stdio.h>
#include <string.h>
#include <sys/un.h>

/* Outside the client socket's folder, which containers are given. */
#define DEFAULT_ADMIN_SOCKET "/run/colld-admin/colld.sock"
#define SOCKET_PATH_SIZE sizeof((struct sockaddr_un *)0)->sun_path

/* Leaves the path empty if it would be too long. */
static inline void admin_socket_for(char path[SOCKET_PATH_SIZE], const char *client_socket)
{
    if (!strcmp(client_socket, DEFAULT_SOCKET))
        snprintf(path, SOCKET_PATH_SIZE, DEFAULT_ADMIN_SOCKET);
    else if (snprintf(path, SOCKET_PATH_SIZE, "%s.admin", client_socket) >= (int)SOCKET_PATH_SIZE)
        path[0] = '\0';
}
