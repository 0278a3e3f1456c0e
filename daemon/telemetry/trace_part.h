/*
 * This node's part in a trace that another node takes (see trace.h). The first TRACE question
 * starts it, and gets the recording as its answer; further ones add their communicators, and are
 * answered at once. It frees itself after its time, or once those communicators have ended. It
 * runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* For the kinds TRACE, TRACE_END and CLOCK. */
void trace_part_answer(struct communicator *carrier, const Colld__Peer__Question *question);

/* A communicator enters communicators_all(). */
void trace_parts_adopt(const struct communicator *communicator);
void trace_parts_close(void);
