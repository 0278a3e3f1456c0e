/*
 * What a client does about a lost daemon. Its watcher thread sleeps until the connection ends, and
 * then fails the communicators that depended on that daemon. They become *orphans*, which only a
 * repair can mend.
 *
 * A communicator of one node goes on, if the daemon had none of its calls. Once that daemon has
 * exited, the watcher calls until another answers. It gives that one the client's host memory and
 * those communicators, failed or not, under their old ids and handles. Only then does the new
 * connection take the old one's place, so other threads can simply repeat what they were asking.
 * All ranks of a communicator decide alike whether it *reattaches*, from its shm segment.
 */
#pragma once

#include "libclient/client/client.h"

coll_status watcher_start(struct coll_client *client, struct error *err);
void watcher_stop(struct coll_client *client);

/* One attempt, by any thread. It does nothing unless the daemon is lost. */
coll_status client_reconnect(struct coll_client *client, struct error *err);
