/* Runs one job both on a processor under test and on the reference, and compares all memory. */
#pragma once

#include "base/util.h"
#include "tests/support/reference.h"
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* skip() does not return, but CMocka does not tell the analyser. */
#define skip_unless(condition)                                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            skip();                                                                                \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define ARENA_ALIGNMENT 256
#define ARENA_BYTES (8 * MIB)

struct runner {
    const char *name;
    uint32_t max_operands;
    /*
     * All operands lie in the arena, which a runner may move to another multiple of its alignment
     * and back. NULL if this machine cannot run it: its tests are then skipped.
     */
    void (*run)(const struct reduce_job *job, char *arena, size_t arena_bytes);
};

struct placement {
    unsigned first, step; /* operand k starts first + k * step bytes past an aligned address */
    bool in_place;        /* the last output is the last input, if they are equally wide */
};

/*
 * Copies the job's inputs into an arena, gives it poisoned outputs, and fails the test unless it
 * writes what the reference does and nothing else. Returns the first output, valid until the next
 * trial.
 */
const void *trial_run(const struct runner *runner, const struct reduce_job *job,
                      struct placement placement);
