/*
 * Decides who survives a shrink, much as MPIX_Comm_shrink does. A communicator's agreement runs at
 * its coordinator or, if that is lost, at the node that the others turn to. After a partition there
 * may be one on each side. It runs on the control loop, and frees itself when no node is left.
 *
 * A rank asks one agreement at a time, and an agreement goes ahead only with a majority of the
 * ranks that it does not know to be dead. So at most one side goes ahead, given four more rules:
 *
 * - Only a rank's own daemon, or that daemon's successor (journal.h), can declare the rank dead. A
 *   lost connection proves nothing.
 * - A rank that has moved on to a later communicator never counts as dead. Otherwise the ranks that
 *   it left behind could become a majority.
 * - A new communicator may start on only some of its nodes. The ranks that miss the start ask
 *   again, and must not form a second majority with others. So their nodes report which ranks that
 *   shrink left out, and those have no vote; or how many spares that grow took, and those count as
 *   alive.
 * - Ranks may go back to a failed communicator after several shrinks and grows, while others go on
 *   from the last. So only ranks that got equally far vote together, and they must be a majority of
 *   the communicator that they got to as well.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

/* For a communicator that forms here; `joiners` is indexed by rank. False if memory runs out. */
bool shrink_agreement_create(uint64_t id, const struct joiner *joiners, uint32_t size);

/* Returns false if the message is invalid. */
bool shrink_agreement_receive(struct node_conn *node_conn, uint64_t id,
                              const Colld__Peer__ShrinkState *state);

/* Bars all shrinks, as its ranks may be of two jobs. Fails instead if a rank is gone. */
bool shrink_agreement_contest(uint64_t id);

/* The node has no ranks left. */
void shrink_agreement_dismiss(struct node_conn *node_conn, uint64_t id);

/* The connection is lost, so the node's ranks may or may not be alive. */
void shrink_agreements_lose(struct node_conn *node_conn);

/* The ranks that a shrink of the communicator waits for. Valid until the next call. */
uint32_t *shrink_agreement_awaited(const struct node_conn *node_conn, uint64_t id, size_t *count);
