/*
 * Which processes took the ranks of a communicator that has no job id. If another process asks for
 * one of those ranks just afterwards, two jobs use the name, and the communicator may hold ranks of
 * both. A conference owns its claim.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

struct name_guard;

/* NULL if memory runs out. */
struct name_guard *name_guard_new(uint64_t communicator, const struct rendezvous_key *key,
                                  const struct joiner *joiners, uint32_t size);
void name_guard_free(struct name_guard *guard);

/* The communicator whose claim the enrolment contests, or 0. Each is returned once. */
uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *request);
