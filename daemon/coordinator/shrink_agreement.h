/*
 * Decides who survives a shrink. A communicator's shrink agreement sits at its coordinator or, once
 * that is lost, at whichever node the others turn to; after a partition there may be one on each
 * side.
 *
 * A rank asks at one shrink agreement at a time, and a shrink agreement goes on only with a
 * majority of the ranks that it does not know to be dead, so at most one side does. That takes
 * three more rules:
 *
 * - "Dead" must be true. Only a rank's own daemon can say so, or that daemon's successor
 *   (journal.h). The end of a connection says nothing.
 * - A rank that has moved on to a later communicator never counts as dead, or the ranks that it
 *   left behind would be a majority.
 * - A new communicator may start on some of its nodes only. The ranks that miss the start ask
 *   again, and must not make a second majority with others. So their nodes report whom that shrink
 *   passed over, and those ranks have no vote; or how many spares that grow took, and those count
 *   as alive.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

/* For a communicator that forms here; enrolments is indexed by rank. False if memory runs out. */
bool shrink_agreement_create(uint64_t id, const struct joiner *joiners, uint32_t size);

/* Returns false if the message is invalid. */
bool shrink_agreement_receive(struct node_conn *node_conn, uint64_t id,
                              const Colld__Peer__ShrinkState *state);

/* Its ranks may be of two jobs, so no shrink is to succeed. False, and no change, if one has gone.
 */
bool shrink_agreement_contest(uint64_t id);

/* The node has no ranks left. */
void shrink_agreement_dismiss(struct node_conn *node_conn, uint64_t id);

void shrink_agreements_lose(struct node_conn *node_conn);

/* The ranks that a shrink of the communicator waits for. Valid until the next call. */
uint32_t *shrink_agreement_awaited(const struct node_conn *node_conn, uint64_t id, size_t *count);
