/* A private colld. Functions that return false have said why. */
#pragma once

#include "tests/support/process.h"

#include <jansson.h>
#include <sys/un.h>

struct daemon {
    pid_t pid; /* 0 unless it runs */
    char socket[sizeof((struct sockaddr_un *)0)->sun_path];
    char address[64]; /* "127.0.0.1:PORT" */
};

/* Returns once it is ready. $COLLD_TEST_DAEMON_ENV, as NAME=VALUE, is set for it alone. */
bool daemon_start(struct daemon *daemon, const char *folder, char name);

/* For one that has ended: at the same socket and address. */
bool daemon_restart(struct daemon *daemon, const char *folder, char name);

/* It must exit with 0, which it does not after a sanitizer's finding. */
bool daemon_stop(struct daemon *daemon);

/* The status document, or NULL if the daemon does not answer. */
json_t *daemon_status(const struct daemon *daemon);

/* From the status: a figure under "memory", and the number of communicators. -1 without one. */
int64_t daemon_memory(const struct daemon *daemon, const char *key);
int64_t daemon_communicators(const struct daemon *daemon);

/* Waits for it to drop all that it held for clients that have gone. */
bool daemon_await_empty(const struct daemon *daemon);
