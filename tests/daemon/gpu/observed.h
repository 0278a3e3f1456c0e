/*
 * Tests of the daemon with a simulated GPU for each rank. Each has a daemon of its own, whose log
 * also gets the simulator's lines. The last rank starts and stops it.
 */
#pragma once

#include "tests/libclient/gpu/graph.h"

extern struct daemon observed;

/* Connects the rank to it. */
void observed_start(struct test_rank *self, const char *setting);
void observed_stop(struct test_rank *self);

/* The lines of its log that hold the text. */
int observed_lines(const char *text);

static inline bool is_last(const struct test_rank *self)
{
    return self->rank == self->size - 1;
}

extern const struct test context_tests[], watching_tests[];
