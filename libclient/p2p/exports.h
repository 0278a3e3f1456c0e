/*
 * The allocations that a rank lets its peers' kernels use in place: those of coll_mem_alloc(),
 * from their first large call on, and registered ones. A call offers a buffer only once every peer
 * has mapped it, and goes through the inboxes until then. The communicator is locked.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* Sets call->kernel.offers, to 0 unless all that its peers would use is mapped. A send to the rank
 * itself needs no export. */
void exports_offer(struct call *call);

/* These take any address in the allocation. Memory that cannot be exported is left alone. */
void exports_register(struct coll_comm *comm, const void *address);
void exports_deregister(struct coll_comm *comm, const void *address);

/* Exports it until it is ended, and waits until every member has mapped it under *number. */
coll_status exports_keep(struct coll_comm *comm, const void *address, uint64_t *number,
                         struct error *err);

/* Ends that. No call that offers it is under way. */
void exports_end(struct coll_comm *comm, const void *address);

/* For memory that is about to be freed. Unless calls are under way, it waits a short while for the
 * peers to unmap it. */
void exports_withdraw(struct coll_comm *comm, const void *address);

/* After a repair: before the members vote, and then to wait for what graphs offer. */
void exports_announce_all(struct coll_comm *comm);
coll_status exports_await_captured(struct coll_comm *comm, struct error *err);

/* Withdraws what the application has freed without saying so or deregistered during a call, or all.
 */
void exports_sweep(struct coll_comm *comm, bool all);
