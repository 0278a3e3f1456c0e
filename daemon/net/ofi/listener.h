/* Protects a provider's listening TCP socket from stray connections. */
#pragma once

#include "daemon/net/link.h"

/* Does nothing if no socket of this process listens on the address, as with RDMA providers. */
void listener_guard(const struct link_address *address);
