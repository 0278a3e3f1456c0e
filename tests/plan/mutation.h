/* Ways to spoil a plan. A mutation changes one step. */
#pragma once

#include "plan/plan.h"

#define EVERY_ACTOR UINT32_MAX

enum role { ROLE_DAEMON, ROLE_STAGER, ROLE_RANK };

enum change {
    CHANGE_DROP,
    CHANGE_REPEAT,
    CHANGE_SWAP_INPUTS,  /* the first and the last */
    CHANGE_REPEAT_INPUT, /* the first takes the last one's place */
    CHANGE_DROP_INPUT,   /* the first */
    CHANGE_STAGE,        /* these set a field to the value */
    CHANGE_DUE,
    CHANGE_LAG,
    CHANGE_FLAGS,
    CHANGE_DEVICE,
    CHANGE_TAG,
    CHANGE_INPUT_BUFFER, /* of the first input */
    CHANGE_INPUT_PART,
    CHANGE_INPUT_BLOCK,
    CHANGE_INPUT_MEMBER,
    CHANGE_OUTPUT_BUFFER, /* of the first output */
    CHANGE_OUTPUT_BLOCK,
    CHANGE_OUTPUT_MEMBER,
};

struct mutation {
    enum role role;
    uint32_t index; /* the node of a daemon, or else the rank; or EVERY_ACTOR in the role */
    enum step_kind kind;
    uint32_t nth; /* among the plan's steps of that kind, from 0 */
    enum change change;
    int value;
};

/* Returns false if the plan has no such step. */
bool mutation_apply(const struct mutation *mutation, struct plan *plan);
