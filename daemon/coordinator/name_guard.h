/*
 * Detects two jobs that use the same communicator name at once. A guard remembers which processes
 * took the ranks of a communicator that has no job id, for as long as they would have waited for
 * another. If one asks for one of those ranks meanwhile, the communicator may hold ranks of both
 * jobs. A coord comm owns its guard, on the control loop.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

struct name_guard;

/* Whether the ranks are surely one job, since one of their processes has started the rest. */
bool name_guard_is_needless(const struct joiner *joiners, uint32_t size);

/* NULL if memory runs out. */
struct name_guard *name_guard_new(uint64_t communicator, const struct rendezvous_key *key,
                                  const struct joiner *joiners, uint32_t size);
void name_guard_free(struct name_guard *guard);

bool name_is_guarded(const struct rendezvous_key *key);

/* The communicator whose guard the request conflicts with, or 0. Each is returned once. */
uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *request);
