/*
 * Gathers charts from all nodes of the communicators that a client may see. Each communicator's
 * coordinator passes the Question on and the Answers back, and keeps nothing. The daemons only
 * collect: colld-ctl draws the conclusions.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* Topics. Each takes a number (of ms to sample for; of calls), a space and a selector. */
void inquiry_examine(struct session *session, uint64_t ask, const char *argument);
void inquiry_history(struct session *session, uint64_t ask, const char *argument);

void inquiry_answer(struct communicator *communicator, const Colld__Peer__Question *question);
void inquiry_take_answer(uint64_t communicator, const Colld__Peer__Answer *answer);
void inquiries_close(void);

/* abort.c: a topic, which takes a selector. */
void abort_selected(struct session *session, uint64_t ask, const char *selector);
