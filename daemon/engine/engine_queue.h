/*
 * An engine queue admits each member's calls in order, starts an operation once every member has
 * one, and finishes the calls when that has succeeded. Its engine comm owns it. On the engine's
 * thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Puts a checked call in its member queue. Creates the engine queue if need be. */
void engine_queue_add(struct engine_call *call);

/* Returns whether anything moved. */
bool engine_queue_progress(struct engine_queue *queue);

/* Whether neither the network nor a GPU uses its buffers any more. Only then may it be freed. */
bool engine_queue_is_quiet(struct engine_queue *queue);
void engine_queue_free(struct engine_queue *queue);
