/*
 * A program is colld's kernels, loaded on one GPU. Whoever loads it frees it. All calls need that
 * GPU to be current.
 */
#pragma once

#include "gpu/gpu.h"
#include "kernels/gpu/device_plan.h"
#include "kernels/launch/launch.h"

struct gpu_program;

/* Says why this build cannot run on such a GPU. Calls no driver. */
coll_status gpu_program_check(const struct gpu_info *info, struct error *err);

/* Slow, and may wait for the GPU's streams: keep it off hot paths. */
coll_status gpu_program_load(const struct gpu_driver *driver, int device,
                             struct gpu_program **program, struct error *err);
void gpu_program_free(struct gpu_program *program);

/* Adds the kernels that run device plans, unless it has them. As slow; only for NVIDIA GPUs. */
int gpu_program_load_device_plans(struct gpu_program *program, const struct gpu_info *info);
int gpu_program_run_device_plan(struct gpu_program *program, struct device_plan *device_plan,
                                enum format format, void *stream);

int gpu_program_launch(struct gpu_program *program, struct kernel_launch *launch, void *stream);

/* Enqueues the job, within the limits of kernel_launch_prepare(). Returns the driver's error. */
int gpu_program_reduce(struct gpu_program *program, const struct reduce_job *job, void *stream);
