/*
 * Has the worker thread close the GPUs that have held no client's memory for gpu_idle_timeout. A
 * context takes hundreds of megabytes, and stands in the way of a reset or an exclusive job. This
 * runs on the control loop, and only while a GPU is open.
 */
#pragma once

void idle_gpus_init(void);

/* After anything that may have opened a GPU. */
void idle_gpus_watch(void);
