/*
 * Resolves another daemon's name and connects to it over TCP, trying each of its addresses. A
 * connector runs on the control loop, and frees itself when it finishes or is cancelled.
 */
#pragma once

#include "base/error.h"

struct connector;

struct connect_result {
    int socket; /* or -1 */
    bool resolved;
    bool tried;      /* a packet may have been sent */
    bool refused;    /* at every address */
    const char *why; /* it failed */
};

/* Runs once, from the loop. The connector is gone by then. */
typedef void connector_done(void *context, const struct connect_result *result);

/*
 * `address` is one host and port, or a comma-separated list of one daemon's IP addresses. The
 * connector tries each at least once, and goes on trying for `retry_ms`.
 */
coll_status connector_start(struct connector **connector, const char *address, uint64_t retry_ms,
                            connector_done *done, void *context, struct error *err);

/* Starts the time for retries anew. Takes NULL. */
void connector_renew(struct connector *connector);

/* Why it has not got through yet. */
const char *connector_last_error(const struct connector *connector);

/* Takes NULL. */
void connector_cancel(struct connector *connector);
