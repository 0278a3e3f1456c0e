/*
 * Makes a software provider demand what hardware ones do, as their sources tell, and aborts when
 * it is not given: memory modes, contexts, size limits, -FI_EAGAIN and completions out of order.
 * It shows that we keep those rules, not that the hardware works.
 */
#pragma once

#include "base/util.h"

/* Marks an address as GPU memory. The processor cannot follow it, but the provider can. */
#define STRICT_GPU_BIT ((uintptr_t)1 << 62)
#define STRICT_GPU_DEVICE 3

/* Where the provider finds an address. Sets *device to -1 for host memory. */
typedef void *strict_locator(const void *address, int *device);

/* manner is "verbs", "efa" or "cxi". Without a locator, STRICT_GPU_BIT marks GPU memory. */
void strict_install(const char *manner, strict_locator *locator);
bool strict_is_installed(void);
