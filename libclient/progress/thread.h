/*
 * The progress thread, of which each client has one. It drives requests while their caller is
 * outside the library, notices that the daemon is silent, and tells the daemon to drop
 * GPU memory and graphs that the application has freed. It never waits for a communicator's lock.
 */
#pragma once

#include "libclient/client/client.h"

coll_status progress_thread_start(struct coll_client *client, struct error *err);

/* Also cleans up after a start that failed, or was never tried. */
void progress_thread_stop(struct coll_client *client);
