/*
 * Connects a client that has lost its daemon to the next one. Its communicators become *orphans*:
 * they have failed, and the new daemon does not know them. Any thread may call this.
 */
#pragma once

#include "libclient/client/client.h"

/* Does nothing unless the daemon is lost. COLL_ERR_DAEMON may pass, so the caller tries again. */
coll_status client_reconnect(struct coll_client *client, struct error *err);
