/*
 * The calling thread's group. It keeps its operations back until it ends, rather than leave that to
 * libcollclient, because a simulated group must start none of them.
 */
#pragma once

#include "libclient/nccl/api/operation.h"
#include "libclient/nccl/comm/task.h"

bool group_is_open(void);

/* Outside a group, these start their work at once. The task is consumed. */
ncclResult_t group_add_task(struct task *task);
ncclResult_t group_add_operation(const struct nccl_operation *operation);

/* After an abort. An open group waits at its end, when its other aborts have been made. */
void group_await_reapers(void);

/* Has an open group end with this result, unless it has failed already. Returns the result. */
ncclResult_t group_note(ncclResult_t result);
