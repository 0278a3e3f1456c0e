/* What this node is made of. */
#pragma once

#include <jansson.h>

/* Slow: reads sysfs and initializes the GPU drivers. NULL if memory runs out. */
json_t *topology_describe(void);
