/*
 * How a communicator fails. Whoever notices first, a rank or the daemon, halts the shm segment, and
 * no call starts after that, but for the receive of a buffered message (direct/eager.h). The daemon
 * then publishes its verdict, the error that all ranks return. A rank that gets none in time uses
 * its own. Any thread may call these without the communicator's lock, except where it says
 * otherwise.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Halts it for this rank's error, and has the daemon tell the others. *err becomes the verdict. */
coll_status comm_fail(struct coll_comm *comm, struct error *err);

/* As comm_fail(), before any halt. The message is "rank N ", the verb, and the error's text. */
coll_status comm_report_failure(struct coll_comm *comm, const char *verb, struct error *err);

/* Only tells the daemon, so it needs no shm segment. */
void comm_send_report(struct coll_comm *comm, struct error *err);

/* Halts it without telling the daemon, which is dead or frozen. */
void comm_halt(struct coll_comm *comm, const struct error *err);

/*
 * Asks the daemon to find the late ranks and fail the communicator. A later call gives up on the
 * daemon if that has taken too long. The communicator is locked.
 */
void comm_report_timeout(struct coll_comm *comm, uint32_t op_queue, uint64_t timeout_ms);

/*
 * For a call that has waited since then, for anything. It finds out whether the daemon is stopped,
 * and halts the communicator if there has been none for too long.
 */
void comm_watch_daemon(struct coll_comm *comm, uint64_t since);

/* The rest are for a halted communicator. */

bool comm_has_verdict(struct coll_comm *comm);

/* Whether it has failed for a lost peer, as far as is known, and this rank has yet to find out. */
bool comm_loss_is_untold(struct coll_comm *comm);

/* Waits for the verdict. */
coll_status comm_verdict(struct coll_comm *comm, struct error *err);

/* Nanoseconds since this was first called. */
uint64_t comm_halted_for(struct coll_comm *comm);

/* Whether the daemon has stopped this use of the ranks' buffers for good. */
bool comm_daemon_has_let_go(const struct coll_comm *comm, enum daemon_use use);
