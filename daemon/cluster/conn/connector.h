/* Resolves another daemon's name and connects to it, trying each of its addresses. */
#pragma once

#include "base/error.h"

struct connector;

struct connect_result {
    int socket; /* or -1 */
    bool resolved, tried;
    const char *why; /* it failed */
};

/* Runs once, from the loop. The connector is gone by then. */
typedef void connector_done(void *context, const struct connect_result *result);

/*
 * address is one endpoint, or IP addresses of one daemon with commas between them. It goes round
 * them again and again for `patience` milliseconds, and at least once.
 */
coll_status connector_start(struct connector **connector, const char *address, uint64_t retry_ms,
                            connector_done *done, void *context, struct error *err);

/* Starts its patience anew. Takes NULL. */
void connector_renew(struct connector *connector);

/* Why it has not got through yet. */
const char *connector_last_error(const struct connector *connector);

/* Takes NULL. */
void connector_cancel(struct connector *connector);
