/*
 * After an upgrade a daemon has several processes, and each answers for its own jobs. This module
 * knows which topics that concerns, and makes one answer of theirs. The current process answers
 * the other topics for all.
 */
#pragma once

#include <jansson.h>

/* Adds a retired process's answer to the current one's, which is NULL if that was a refusal. */
typedef void answer_merger(json_t **answer, json_t *other);

/* NULL if only the current process is to be asked. */
answer_merger *merger_for(const char *topic);
