/* Finds the GPU that NCCL's API leaves implicit. Any thread may call these. */
#pragma once

#include <stdbool.h>

/* The calling thread's GPU; 0 if it has chosen none, and COLL_HOST if the process sees none. */
int current_device(void);
int visible_device_count(void);

/* Whether RCCL's fp8 types mean the FNUZ formats on this GPU, and not OCP's as in colld. */
bool device_fp8_is_fnuz(int device);
