/* Names the ranks that a rendezvous still waits for. It runs on the control loop. */
#pragma once

#include "daemon/coordinator/joiner.h"

/* Tells a RAS query which ranks a join or a shrink still waits for. */
void rendezvous_answer(struct node_conn *node_conn, const Colld__Peer__Question *question);

void rendezvous_explain_timeout(const struct rendezvous *rendezvous, uint64_t timeout_ms,
                                struct error *err);
