/* What the functions that make a communicator share. The caller's thread runs these. */
#pragma once

#include "libclient/nccl/api/group.h"

/* Consumes the task, which may be NULL. The handle is usable at once, if only to abort it. */
ncclResult_t task_submit(struct task *task, ncclComm_t *handle, struct nccl_connection *connection,
                         int device, const ncclConfig_t *given);

/* Whether a communicator can be made from this one. Clears *child. */
ncclResult_t parent_check(ncclComm_t parent, ncclComm_t *child, const char *function);

/* A split or a grow is a collective, so the peers' must not pair with this rank's next. */
ncclResult_t parent_refuse(ncclComm_t parent, ncclResult_t refusal);

/* For the task's new communicator. */
coll_comm_options task_join_options(const struct task *task);
