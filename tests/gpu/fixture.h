/* What the driver's tests share. */
#pragma once

#include "gpu/program.h"
#include "tests/support/simulated_gpu/cuda_extra.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

extern const struct gpu_driver *gpu;
extern struct cuda_api cuda;
extern struct cuda_extra extra;
extern void *stream; /* on device 0 */

#define OK(call) assert_string_equal(gpu->error_name(call), gpu->error_name(0))

/*
 * Sets the above, and leaves device 0 current. Says why and returns false if there is no GPU. The
 * driver is HIP where COLL_HIP_LIBRARY names a stand-in, and `cuda` is then what lies beneath it.
 */
bool fixture_open(void);

void *device_alloc(size_t bytes);
void device_write(void *to, const void *from, size_t bytes);
void device_read(void *to, const void *from, size_t bytes);
/* A reservation of four granules, of which the first two are mapped, each on its own. */
char *segments_map(size_t *granule);
void segments_unmap(char *base, size_t granule);

/* A registered page, as the CPU and the GPU see it. */
struct flags {
    _Atomic uint64_t *host;
    uint64_t *mapped;
};
struct flags flags_create(void);
void flags_destroy(struct flags flags);
/* Waits until the flag is not zero, and returns it. Zero if it never comes to that. */
uint64_t flag_await(_Atomic uint64_t *flag);
