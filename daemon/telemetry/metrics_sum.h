/*
 * Adds the metrics of retired processes (daemon/core/sibling.h) to this one's. They arrive as
 * JSON, at most a second old. The counters of a process that has ended are kept, so that no sum
 * ever falls. It runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

/* Keeps the counters of a process that has ended. Takes NULL. */
void metrics_sum_keep(const char *text);

/*
 * These add to an array of metrics: what was kept, and what the siblings report. They leave out
 * what the session may not see, and the labels with users' text unless `named`.
 */
void metrics_sum_add_kept(json_t *metrics, const struct session *session);
void metrics_sum_add_siblings(json_t *metrics, const struct session *session, bool named);
