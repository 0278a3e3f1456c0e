/*
 * Counters for monitoring, which docs/operating.md lists. Most are sums of the stats in the shm
 * segments. Ranks can write their own stats, so the sums are kept by user, and nobody can falsify
 * another user's. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

#include <jansson.h>

enum error_stage { ERROR_IN_JOIN, ERROR_IN_COMMUNICATOR, ERROR_STAGES };

void metrics_count_error(uid_t user, enum error_stage stage, coll_status status);

/* Keeps the counts of a communicator that is leaving communicators_all(). */
void metrics_retire(const struct communicator *communicator);

/* What the session may see. Without one: all users' figures, and their text only by the setting
 * metrics_labels. */
json_t *metrics_describe(const struct session *session);

/* All figures, without those of the siblings that still run. */
json_t *metrics_describe_own(void);

/* The topic "metrics". */
void metrics_query(struct session *session, uint64_t rpc_id, const char *argument);
