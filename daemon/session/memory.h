/*
 * The RPCs by which a client shares memory with the daemon: host memory that the daemon allocates,
 * and GPU memory that it imports or keeps for peers. Each becomes a region, which the session owns
 * and its user's quota pays for. The handlers run on the control loop, and imports on the worker
 * thread.
 */
#pragma once

#include "daemon/device/region.h"
#include "daemon/session/session.h"

void memory_allocate(struct session *session, uint64_t rpc_id, const Colld__Allocate *allocate);
void memory_restore(struct session *session, uint64_t rpc_id, const Colld__Region *message);
void memory_deposit(struct session *session, uint64_t rpc_id);
void memory_import(struct session *session, uint64_t rpc_id, const Colld__Import *message);
void memory_release(struct session *session, uint64_t rpc_id, const Colld__Release *release);

/* Moves a host region that has come from a sibling from its list to the session's, if it can. */
void memory_adopt(struct session *session, struct region *region);

/* Ends the session's hold on a region, if it has one of that id. */
void memory_withdraw(struct session *session, uint64_t id);

/* Releases one of the session's regions. Returns false if none was left. */
bool memory_drop_some(struct session *session);

void memory_reply(struct session *session, uint64_t rpc_id, const struct region *region,
                  bool with_fd);
