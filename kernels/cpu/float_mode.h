/*
 * Enters and leaves the default floating-point mode: round to nearest, subnormals kept, no traps.
 * Writing the control register stalls the pipeline, so that happens only if the mode differs.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

#define MXCSR_DEFAULT 0x1f80U
#define MXCSR_RAISED_FLAGS 0x3fU

typedef unsigned float_mode;

/* Returns whether float_mode_restore() is needed. */
static inline bool float_mode_reset(float_mode *saved)
{
    *saved = _mm_getcsr();
    if ((*saved & ~MXCSR_RAISED_FLAGS) == MXCSR_DEFAULT)
        return false;
    _mm_setcsr(MXCSR_DEFAULT);
    return true;
}

static inline void float_mode_restore(const float_mode *saved)
{
    _mm_setcsr(*saved);
}

#elif defined(__aarch64__)

typedef uint64_t float_mode;

static inline void float_mode_restore(const float_mode *saved)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(*saved) : "memory");
}

static inline bool float_mode_reset(float_mode *saved)
{
    __asm__ volatile("mrs %0, fpcr" : "=r"(*saved));
    if (*saved == 0)
        return false;
    float_mode_restore(&(float_mode){0});
    return true;
}

#else
#include <fenv.h>

typedef fenv_t float_mode;

static inline bool float_mode_reset(float_mode *saved)
{
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
    return true;
}

static inline void float_mode_restore(const float_mode *saved)
{
    fesetenv(saved);
}

#endif
