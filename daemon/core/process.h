/* What the kernel says about another process on this node. */
#pragma once

#include <stdint.h>

/* "running", "stopped", "traced" or "uninterruptible"; NULL if the process cannot be seen. */
const char *process_state(uint32_t pid);
