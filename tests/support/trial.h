/*
 * Runs a recipe and checks every byte: inputs are random and must not change, outputs must
 * match the reference bit for bit, and guards and gaps must stay unwritten.
 */
#pragma once

#include "tests/support/recipe.h"

struct trial;

/* How a call is made and awaited. */
struct mode {
    const char *name;
    void (*fill)(struct trial *trial, enum role role, coll_call *call);
    coll_status (*wait)(struct trial *trial); /* or NULL */
};

extern const struct mode mode_blocking;
extern const struct mode mode_request;        /* and coll_request_wait() */
extern const struct mode mode_request_tested; /* and coll_request_test() */
extern const struct mode mode_request_polled; /* and poll() on its descriptor */

struct trial {
    const struct test_rank *self;
    struct recipe recipe;
    uint64_t data_seed, factor_seed;
    struct blocks blocks[ROLE_COUNT];
    struct buffer *homes[ROLE_COUNT]; /* in place, both are the same */
    size_t starts[ROLE_COUNT];        /* bytes into the home */
    coll_request *requests[ROLE_COUNT];
    uint64_t timeout_ms;
    void *stream; /* set by modes that use one */
    struct buffer buffers[ROLE_COUNT], factor;
};

/* Allocates and fills the buffers. */
void trial_prepare(struct trial *trial, struct test_rank *self, const struct recipe *recipe);
void trial_release(struct trial *trial);

/* New inputs and unwritten outputs in the same buffers. All ranks must do it equally often. */
void trial_refill(struct trial *trial);

coll_status trial_start(struct trial *trial);
coll_status trial_wait(struct trial *trial);
void trial_check(struct trial *trial);
void trial_check_untouched(struct trial *trial);
void trial_check_poisoned(struct trial *trial);

/* The output must be all right or all poisoned. Returns whether it is right. */
bool trial_check_whole(struct trial *trial);

/* Waits, checks and releases. */
void trial_finish(struct trial *trial);

/* All of it, from the stack. */
void trial_run(struct test_rank *self, const struct recipe *recipe);

/* The same for a call that should fail: returns its status, and checks nothing. */
coll_status trial_attempt(struct test_rank *self, const struct recipe *recipe);

/* Room for many; free() it. */
struct trial *trials_allocate(size_t count);

/* The pointer that the call gets. */
void *trial_pointer(const struct trial *trial, enum role role);

/* Makes this the case that a failure is reported with. */
void trial_announce(const struct trial *trial);
