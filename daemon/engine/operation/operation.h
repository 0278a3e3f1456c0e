/*
 * An operation carries out the calls that all of an engine queue's members have admitted. The queue
 * owns it. On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Returns NULL if it has failed the engine comm instead. */
struct engine_operation *operation_start(struct engine_queue *queue);

/* Returns whether anything moved. */
bool operation_advance(struct engine_operation *operation);
bool operation_succeeded(const struct engine_operation *operation);

/* Whether it has no transfer or device work outstanding. Only then may it be freed. */
bool operation_is_quiet(const struct engine_operation *operation);

/* Takes NULL. */
void operation_free(struct engine_operation *operation);

/* Frees the operations and transfers that are kept for reuse. */
void operations_clear(void);
