/* What the kernel says about another process on this node. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* "running", "stopped", "traced", "uninterruptible" or "zombie"; NULL if it cannot be seen. */
const char *process_state(uint32_t pid);

/* 0 if it cannot be seen. */
uint32_t process_parent(uint32_t pid);

/* False for a zombie, and for pid 0, which stands for a process outside the caller's namespace. */
bool process_is_alive(uint32_t pid);
