/* Series of trials, on whatever kinds of memory and modes a palette offers. */
#pragma once

#include "tests/support/trial.h"

/* Both lists end with NULL. Ranks may have different palettes. */
struct palette {
    const struct memory *const *memories;
    const struct mode *const *modes;
};

#define MEMORIES(...) ((const struct memory *const[]){__VA_ARGS__, NULL})
#define MODES(...) ((const struct mode *const[]){__VA_ARGS__, NULL})

extern const struct palette host_palette;

/* Sets each rank's own choices. Half of the time all choose alike, as the fastest paths need. */
void recipe_vary(struct recipe *recipe, struct test_rank *self, const struct palette *palette);

/* A varied recipe with a random type, op and root, whose blocks have about this many bytes. */
struct recipe recipe_random(struct test_rank *self, const struct palette *palette,
                            enum operation operation, size_t bytes);

/* The same, of any operation and any size up to the limit. */
struct recipe recipe_any(struct test_rank *self, const struct palette *palette, size_t most_bytes);

/* Tiny counts, and those on both sides of each size at which colld changes its method. */
void sweep_sizes(struct test_rank *self, const struct palette *palette, enum operation operation,
                 size_t most_bytes);

/* Every operation, at each of the sizes. */
void sweep_operations(struct test_rank *self, const struct palette *palette, const size_t *bytes,
                      size_t count);

/* Inputs that are in place: a root's in that memory, which may be read-only, and an alltoall's. */
void sweep_in_place(struct test_rank *self, const struct memory *memory, const struct mode *mode);

/* Every type with every op that it has, through the reducing operations in turn. */
void sweep_arithmetic(struct test_rank *self, const struct palette *palette, size_t most_bytes);

/* Single calls, calls in flight together, and groups, at random. */
void sweep_random(struct test_rank *self, const struct palette *palette, size_t steps,
                  size_t most_bytes);

/* Calls on two communicators, which odd and even ranks start in opposite orders. */
void sweep_opposite_orders(struct test_rank *self, const struct palette palettes[2], size_t rounds,
                           bool grouped);

/* In a group, every rank sends twice to every rank, itself too, starting with a different peer. */
void sweep_transfers(struct test_rank *self, const struct palette *palette, size_t bytes);

/* A group of small allreduces: runs of one type and op, which may be fused, and others between. */
void sweep_small_allreduces(struct test_rank *self, const struct palette *palette, size_t count);

/* Starts prepared trials in order, or as a group, and finishes them last to first. */
void trials_run(struct trial *trials, size_t count, bool grouped);
