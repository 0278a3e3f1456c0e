/* Resolves a coordinator's name and connects to it, trying each of its addresses. */
#pragma once

#include "base/fault.h"

struct dialer;

/* Runs once, from the loop, with a socket or else -1 and the reason. The dialer is gone by then. */
typedef void dialer_done(void *context, int socket, const char *why);

coll_status dialer_start(struct dialer **dialer, const char *address, dialer_done *done,
                         void *context, struct fault *fault);

/* Takes NULL. */
void dialer_cancel(struct dialer *dialer);
