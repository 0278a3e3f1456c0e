/*
 * Which processes took the ranks of a communicator that has no job id. If another process asks for
 * one of those ranks just afterwards, two jobs use the name, and the communicator may hold ranks of
 * both. A conference owns its claim.
 */
#pragma once

#include "daemon/service/coordinator.h"

struct claim;

/* NULL if memory runs out. */
struct claim *claim_new(uint64_t communicator, const struct proposal *proposal);
void claim_free(struct claim *claim);

/* The communicator whose claim the enrolment contests, or 0. Each is returned once. */
uint64_t claim_contested(const struct rendezvous *rendezvous, const struct downlink *downlink,
                         const Colld__Peer__Enrol *enrol);
