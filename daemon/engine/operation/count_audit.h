/*
 * Finds out whose counts do not match, in a call across nodes where only the two ends of a block
 * know its count. The signature check shows only that some pair differs. An alltoall of the counts
 * then shows which, for the error message. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

void count_audit_start(struct engine_operation *operation);

/*
 * Call it when the audit's runner is done. The node that finds the pair fails the engine comm, and
 * the others wait to be told.
 */
void count_audit_finish(struct engine_operation *operation);
