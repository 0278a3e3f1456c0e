/* Resolves another daemon's name and connects to it, trying each of its addresses. */
#pragma once

#include "base/error.h"

struct dialer;

struct dialled {
    int socket; /* or -1 */
    bool resolved, tried;
    const char *why; /* it failed */
};

/* Runs once, from the loop. The dialer is gone by then. */
typedef void dialer_done(void *context, const struct dialled *result);

/*
 * address is one endpoint, or IP addresses of one daemon with commas between them. It goes round
 * them again and again for `patience` milliseconds, and at least once.
 */
coll_status dialer_start(struct dialer **dialer, const char *address, uint64_t patience,
                         dialer_done *done, void *context, struct fault *fault);

/* Starts its patience anew. Takes NULL. */
void dialer_renew(struct dialer *dialer);

/* Why it has not got through yet. */
const char *dialer_trouble(const struct dialer *dialer);

/* Takes NULL. */
void dialer_cancel(struct dialer *dialer);
