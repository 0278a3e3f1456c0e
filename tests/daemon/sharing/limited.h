/* A daemon with settings of its own, which belongs to one rank. */
#pragma once

#include "tests/support/suite.h"

#include <stdio.h>

static inline void limited_start(struct daemon *daemon, const char *setting)
{
    *daemon = (struct daemon){0};
    snprintf(daemon->socket, sizeof daemon->socket, "%s/limited.sock", world->folder);
    pid_t pid = process_fork();
    if (!pid) {
        char path[PATH_MAX];
        execl(process_locate(path, "bin/colld"), "colld", "--quiet", "--socket", daemon->socket,
              "--set", setting, NULL);
        _exit(EXIT_FAILURE);
    }
    daemon->pid = pid;
    CHECK_EVENTUALLY(daemon_communicators(daemon) == 0);
}
