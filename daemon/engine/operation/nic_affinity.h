/*
 * Which NICs lie nearest each GPU, and whether the network can read and write its memory. Both are
 * found out when first needed, and kept. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"
#include "plan/node/node.h"

/* For node_shape.reached_gpus, given the rest of the shape. */
uint64_t nic_affinity_reached_gpus(const struct node_shape *shape,
                                   const struct signature *signature,
                                   const struct execution *execution);

/* Fills in the kind of memory, and the rails to prefer, of a transfer that is not eager. */
void nic_affinity_place(struct net_transfer *transfer, const struct engine_runner *runner,
                        const struct step *step);
