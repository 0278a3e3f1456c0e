/* The structs that this folder's modules share. They belong to the engine's thread. */
#pragma once

#include "daemon/engine/operation/signature_check.h"
#include "daemon/engine/state/state.h"

/* An operation may have one runner for each. Their transfers have labels that never match. */
enum runner_purpose { PURPOSE_DATA, PURPOSE_SIGNATURE_CHECK, PURPOSE_AUDIT, PURPOSE_COUNT };

/* See engine_runner.h. */
struct engine_runner {
    struct engine_queue *queue;
    enum runner_purpose purpose;
    bool started;
    bool broken;          /* a transfer was not delivered */
    uint32_t outstanding; /* transfers and device work */
    struct plan plan;
    struct pipeline pipeline;
    struct executor executor;
    struct device_user user;
};

/* See operation.h. */
struct engine_operation {
    struct engine_queue *queue;
    struct engine_operation *next_spare;
    struct signature_summary own, all; /* of this node, and of all nodes */
    bool agreed;                       /* the signature check has passed */
    struct charge charge;
    struct engine_runner runners[PURPOSE_COUNT];
    struct views signature_check_views;
    uint64_t *audit; /* [member queue][side][rank] */

    /* By member queue. */
    int16_t devices[SIDE_COUNT][MAX_LOCAL_RANKS];
    uint64_t factors[MAX_LOCAL_RANKS];
    struct views views[MAX_LOCAL_RANKS];
};

/* Where an operand of the runner's plan lies. */
static inline int16_t engine_runner_device(const struct engine_runner *runner,
                                           const struct ref *ref)
{
    if (ref->buffer == BUFFER_SCRATCH)
        return PLAN_HOST;
    return runner->executor.execution.views[ref->member].of[ref->buffer].device;
}
