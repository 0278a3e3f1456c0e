/* What the stand-in for AMD's HIP runtime runs on. */
#pragma once

#include "gpu/hip_api.h"

/*
 * Replaces entries with those of HIP's NVIDIA platform, which need a current CUDA context. Only
 * the library for real GPUs has it.
 */
__attribute__((weak)) void nvidia_platform_adopt(struct hip_api *table);
