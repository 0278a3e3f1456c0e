#include "tests/support/sweep.h"

#include "kernels/reduce.h"

#define MOST_IN_A_STEP 6

const struct palette host_palette = {
    MEMORIES(&memory_heap, &memory_shared, &memory_stack, &memory_shared, &memory_read_only),
    MODES(&mode_blocking, &mode_request, &mode_blocking, &mode_request_tested, &mode_blocking,
          &mode_request_polled)};

static const struct memory *memory_choose(const struct palette *palette, uint64_t *state)
{
    size_t count = 1;
    while (palette->memories[count])
        count++;
    return palette->memories[random_below(state, count)];
}

static const struct mode *mode_choose(const struct palette *palette, uint64_t *state)
{
    size_t count = 1;
    while (palette->modes[count])
        count++;
    return palette->modes[random_below(state, count)];
}

static unsigned misalignment_choose(coll_dtype dtype, uint64_t *state)
{
    uint64_t unit = random_below(state, 2) ? dtype_size(dtype) : 1;
    return random_below(state, 2) ? (unsigned)(random_below(state, 17) * unit) : 0;
}

void recipe_vary(struct recipe *recipe, struct test_rank *self, const struct palette *palette)
{
    bool alike = random_below(&self->common, 2);
    uint64_t state = ~random_next(alike ? &self->common : &self->own);
    recipe->memory[SEND] = memory_choose(palette, &state);
    recipe->memory[RECV] = alike ? recipe->memory[SEND] : memory_choose(palette, &state);
    for (enum role role = SEND; role < ROLE_COUNT; role++)
        recipe->misalignment[role] = misalignment_choose(recipe->dtype, &state);
    recipe->mode = mode_choose(palette, &state);
    recipe->in_place = random_below(&state, 3) == 0;
    recipe->scattered = random_below(&state, 2);
    recipe->null_if_unused = random_below(&state, 2);
}

static bool dtype_has_op(coll_dtype dtype, coll_op op)
{
    return !dtype_is_float(dtype) || (op != COLL_BAND && op != COLL_BOR && op != COLL_BXOR);
}

struct recipe recipe_random(struct test_rank *self, const struct palette *palette,
                            enum operation operation, size_t bytes)
{
    struct recipe recipe = {.operation = operation};
    recipe.dtype = (coll_dtype)random_below(&self->common, DTYPE_COUNT);
    coll_op op = (coll_op)random_below(&self->common, OP_COUNT);
    recipe.op = operations[operation].reduces && dtype_has_op(recipe.dtype, op) ? op : COLL_SUM;
    recipe.count = divide_up(bytes, dtype_size(recipe.dtype));
    recipe.root = (int)random_below(&self->common, (uint64_t)self->size);
    recipe_vary(&recipe, self, palette);
    return recipe;
}

/* Each order of magnitude is as likely as any other. */
static size_t bytes_choose(struct test_rank *self, size_t most)
{
    uint64_t halvings = random_below(&self->common, (uint64_t)(64 - __builtin_clzll(most)));
    return random_below(&self->common, (most >> halvings) + 1);
}

struct recipe recipe_any(struct test_rank *self, const struct palette *palette, size_t most_bytes)
{
    enum operation operation = (enum operation)random_below(&self->common, OPERATION_COUNT);
    return recipe_random(self, palette, operation, bytes_choose(self, most_bytes));
}

static void sweep_count(struct test_rank *self, const struct palette *palette,
                        enum operation operation, size_t bytes, int more_elements)
{
    static const coll_dtype dtypes[] = {COLL_FLOAT32, COLL_BFLOAT16, COLL_INT32, COLL_FLOAT64,
                                        COLL_UINT8};
    struct recipe recipe = {.operation = operation};
    recipe.dtype = dtypes[random_below(&self->common, ARRAY_SIZE(dtypes))];
    recipe.count = bytes / dtype_size(recipe.dtype) + (size_t)more_elements;
    recipe.root = (int)random_below(&self->common, (uint64_t)self->size);
    recipe_vary(&recipe, self, palette);
    trial_run(self, &recipe);
}

void sweep_sizes(struct test_rank *self, const struct palette *palette, enum operation operation,
                 size_t most_bytes)
{
    static const int counts[] = {1, 2, 3, 7, 64, 257};
    static const size_t edges[] = {8 * KIB,   16 * KIB, 64 * KIB, 128 * KIB,
                                   256 * KIB, MIB,      4 * MIB,  32 * MIB};
    for (size_t i = 0; i < ARRAY_SIZE(counts); i++)
        sweep_count(self, palette, operation, 0, counts[i]);
    for (size_t i = 0; i < ARRAY_SIZE(edges) && edges[i] <= most_bytes; i++)
        for (int more = edges[i] < MIB ? -1 : 0; more <= 1; more++)
            sweep_count(self, palette, operation, edges[i], more);
    /* Enough rounds to go around every ring of slots. */
    sweep_count(self, palette, operation, 3 * most_bytes, 77);
}

void sweep_in_place(struct test_rank *self, const struct memory *memory, const struct mode *mode)
{
    static const enum operation chosen[] = {BROADCAST, SCATTER, SCATTERV, ALLTOALL};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++)
        for (size_t count = 25; count < MIB; count *= 150)
            trial_run(self, &(struct recipe){
                                chosen[i], COLL_INT32, .count = count, .root = (int)i % self->size,
                                .memory = {memory, memory}, .mode = mode, .in_place = true});
}

void sweep_operations(struct test_rank *self, const struct palette *palette, const size_t *bytes,
                      size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
            struct recipe recipe = recipe_random(self, palette, operation, bytes[i]);
            trial_run(self, &recipe);
        }
    }
}

void sweep_arithmetic(struct test_rank *self, const struct palette *palette, size_t most_bytes)
{
    static const enum operation reductions[] = {ALLREDUCE, REDUCE, ALLREDUCE, REDUCE_SCATTER,
                                                REDUCE_SCATTERV};
    size_t next = random_below(&self->common, ARRAY_SIZE(reductions));
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (coll_op op = 0; op < OP_COUNT; op++) {
            if (!dtype_has_op(dtype, op))
                continue;
            struct recipe recipe = {reductions[next++ % ARRAY_SIZE(reductions)], .dtype = dtype,
                                    .op = op};
            size_t most = random_below(&self->common, 3) ? KIB : most_bytes;
            recipe.count = 100 + random_below(&self->common, most / dtype_size(dtype));
            recipe.root = (int)random_below(&self->common, (uint64_t)self->size);
            recipe_vary(&recipe, self, palette);
            trial_run(self, &recipe);
        }
    }
}

void trials_run(struct trial *trials, size_t count, bool grouped)
{
    if (grouped)
        CHECK_OK(coll_group_start());
    for (size_t i = 0; i < count; i++)
        CHECK_OK(trial_start(&trials[i]));
    if (grouped)
        CHECK_OK(coll_group_end());
    /* Freeing GPU memory waits for the device, so nothing is freed while a call is in flight. */
    for (size_t i = count; i-- > 0;) {
        CHECK_OK(trial_wait(&trials[i]));
        trial_check(&trials[i]);
    }
    for (size_t i = 0; i < count; i++)
        trial_release(&trials[i]);
}

void sweep_random(struct test_rank *self, const struct palette *palette, size_t steps,
                  size_t most_bytes)
{
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(MOST_IN_A_STEP);
    for (size_t step = 0; step < steps; step++) {
        uint64_t kind = random_below(&self->common, 4);
        size_t count = kind < 2 ? 1 : 2 + random_below(&self->common, MOST_IN_A_STEP - 1);
        for (size_t i = 0; i < count; i++) {
            struct recipe recipe = recipe_any(self, palette, most_bytes);
            trial_prepare(&trials[i], self, &recipe);
        }
        trials_run(trials, count, kind == 3);
    }
}

void sweep_opposite_orders(struct test_rank *self, const struct palette palettes[2], size_t rounds,
                           bool grouped)
{
    struct test_rank other = rank_join_another(self, "other", NULL);
    struct test_rank *ranks[] = {self, &other};
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(4);
    for (size_t round = 0; round < rounds; round++) {
        for (int i = 0; i < 4; i++) {
            struct recipe recipe = recipe_any(ranks[i / 2], &palettes[i / 2], 600 * KIB);
            trial_prepare(&trials[(i + 2 * self->rank) % 4], ranks[i / 2], &recipe);
        }
        trials_run(trials, 4, grouped);
    }
    rank_leave(&other);
}

void sweep_transfers(struct test_rank *self, const struct palette *palette, size_t bytes)
{
    size_t size = (size_t)self->size;
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(2 * size);
    for (size_t i = 0; i < 2 * size; i++) {
        struct recipe recipe = recipe_random(self, palette, SHIFT, bytes + i);
        recipe.root = (int)(i % size);
        trial_prepare(&trials[i / size * size + (i + (size_t)self->rank) % size], self, &recipe);
    }
    trials_run(trials, 2 * size, true);
}

void sweep_small_allreduces(struct test_rank *self, const struct palette *palette, size_t count)
{
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(count);
    struct recipe recipe = {0};
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || (i > count / 2 && random_below(&self->common, 6) == 0))
            recipe = recipe_random(self, palette, ALLREDUCE, 0);
        recipe.count = random_below(&self->common, i == 3 * count / 4 ? 30000 : 200);
        recipe_vary(&recipe, self, palette);
        trial_prepare(&trials[i], self, &recipe);
    }
    trials_run(trials, count, true);
}
