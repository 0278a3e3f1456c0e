/* Answers to colld-ctl's queries. status.c has the table of topics. */
#pragma once

#include "daemon/session/session.h"

#include <jansson.h>

/* Takes the value. NULL stands for a lack of memory. */
void status_reply(struct session *session, uint64_t rpc_id, json_t *value);
void status_reply_text(struct session *session, uint64_t rpc_id, const char *text);

/* NULL for an unknown one. */
const char *status_lane_name(uint32_t lane);
