/* A daemon with settings of its own, which belongs to one rank. */
#pragma once

#include "tests/support/suite.h"

#include <stdio.h>
#include <sys/stat.h>

#define OTHER_USER 54321

static inline void users_check_possible(void)
{
    if (seteuid(OTHER_USER) || seteuid(0))
        check_skip("only root can act as two users");
    CHECK(chmod(world->folder, 0711) == 0);
}

static inline void limited_start(struct daemon *daemon, const char *setting)
{
    *daemon = (struct daemon){0};
    snprintf(daemon->socket, sizeof daemon->socket, "%s/limited.sock", world->folder);
    pid_t pid = process_fork();
    if (!pid) {
        char path[PATH_MAX];
        execl(process_locate(path, "bin/colld"), "colld", "--socket", daemon->socket, "--set",
              "log_level=error", "--set", setting, NULL);
        _exit(EXIT_FAILURE);
    }
    daemon->pid = pid;
    CHECK_EVENTUALLY(daemon_communicators(daemon) == 0);
}
