/* The CPU quota of this process's cgroup, or of the nearest one above it that has a quota. */
#pragma once

#include "base/util.h"

/* In how many periods the cgroup has used up its quota, and was stopped. 0 if there is none. */
uint64_t cpu_quota_throttlings(void);
