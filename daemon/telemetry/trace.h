/* Collects the spans that ledgers hold while a board is traced. colld-ctl makes the timeline. */
#pragma once

#include "daemon/comm/communicator.h"

/* The topic "trace". Its argument is the milliseconds, and perhaps a space and a name. */
void trace_query(struct session *session, uint64_t ask, const char *argument);

/* A communicator enters or leaves communicators_all(). */
void traces_adopt(const struct communicator *communicator);
void traces_retire(const struct communicator *communicator);
