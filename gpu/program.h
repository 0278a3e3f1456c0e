/* colld's kernels, loaded on one GPU. All calls need that GPU to be current. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/launch.h"

struct gpu_program;

/* Slow, and may wait for the GPU's streams: keep it off hot paths. */
coll_status gpu_program_load(const struct gpu_driver *driver, int device,
                             struct gpu_program **program, struct fault *fault);
void gpu_program_free(struct gpu_program *program);

/* Enqueues the job, within the limits of kernel_launch_prepare(). Returns the driver's error. */
int gpu_program_reduce(struct gpu_program *program, const struct reduce_job *job, void *stream);
