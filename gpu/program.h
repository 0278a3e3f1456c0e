/*
 * A program is colld's kernels, loaded on one GPU. Whoever loads it frees it. All calls need that
 * GPU to be current.
 */
#pragma once

#include "gpu/gpu.h"
#include "kernels/direct/work.h"
#include "kernels/experts/job.h"
#include "kernels/launch/launch.h"

struct gpu_program;

/* Says why this build cannot run on such a GPU. Calls no driver. */
coll_status gpu_program_check(const struct gpu_info *info, struct error *err);

/* Slow, and may wait for the GPU's streams: keep it off hot paths. */
coll_status gpu_program_load(const struct gpu_driver *driver, int device,
                             struct gpu_program **program, struct error *err);
void gpu_program_free(struct gpu_program *program);

/* Adds the gpu-direct lane's kernel, unless it has that. As slow. */
int gpu_program_load_direct(struct gpu_program *program, const struct gpu_info *info);

/* Says that other processes use the GPU, and leave this one room for so many blocks at most. */
void gpu_program_share(struct gpu_program *program, uint32_t room);

/*
 * Launches it on a work list. With `list`, the words are first uploaded to that GPU memory.
 * Without, it has at most WORK_WORDS, and no batch that continues.
 */
int gpu_program_run_direct(struct gpu_program *program, const u64 *words, size_t count,
                           uint32_t batch_count, u64 *list, void *stream);

/* Adds the kernels of dispatch and combine, unless it has those. As slow. */
int gpu_program_load_experts(struct gpu_program *program, const struct gpu_info *info);

/* Launches one on job->threads threads: whole blocks, or part of one. */
int gpu_program_run_experts(struct gpu_program *program, enum experts_kernel kernel,
                            struct experts_job *job, void *stream);

int gpu_program_launch(struct gpu_program *program, struct kernel_launch *launch, void *stream);

/* Enqueues the job, within the limits of kernel_launch_prepare(). Returns the driver's error. */
int gpu_program_reduce(struct gpu_program *program, const struct reduce_job *job, void *stream);
