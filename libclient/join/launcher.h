/* What a job's launcher says in the environment. */
#pragma once

#include "proto/limits.h"

#include <stddef.h>
#include <stdint.h>

/* The job's id and restart count, or an empty string without a launcher. */
void launcher_token(char *token, size_t size);

/*
 * How well that token tells this job from others. For a communicator of the job's own size, *launch
 * becomes a hash of what else does so. That is no part of the token, which spares must share.
 */
enum identity launcher_identify(int size, uint64_t *launch);
