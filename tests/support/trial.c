#include "tests/support/trial.h"

#include "base/text.h"
#include "tests/support/contents.h"

#include <poll.h>
#include <string.h>

#define GUARD_BYTES 256

static void blocking_fill(UNUSED struct trial *trial, UNUSED enum role role, UNUSED coll_call *call)
{
}

static void request_fill(struct trial *trial, enum role role, coll_call *call)
{
    call->request = &trial->requests[role];
}

static coll_status request_test_until_done(coll_request *request)
{
    int done = 0;
    coll_status status = COLL_OK;
    while (!(status = coll_request_test(request, &done)) && !done)
        usleep(20);
    CHECK(done);
    return status;
}

static coll_status request_poll(coll_request *request)
{
    struct pollfd readable = {.events = POLLIN};
    CHECK_OK(coll_request_fd(request, &readable.fd));
    CHECK(poll(&readable, 1, 30 * 1000) == 1 && (readable.revents & POLLIN));
    int done = 0;
    coll_status status = coll_request_test(request, &done);
    CHECK(done);
    return status;
}

static coll_status requests_wait(struct trial *trial)
{
    const struct mode *mode = trial->recipe.mode;
    coll_status (*wait)(coll_request *) = mode == &mode_request_tested   ? request_test_until_done
                                          : mode == &mode_request_polled ? request_poll
                                                                         : coll_request_wait;
    CHECK(trial->requests[SEND]);
    coll_status result = COLL_OK;
    for (enum role role = SEND; role < ROLE_COUNT; role++) {
        coll_status status = trial->requests[role] ? wait(trial->requests[role]) : COLL_OK;
        result = result ? result : status;
        trial->requests[role] = NULL;
    }
    return result;
}

const struct mode mode_blocking = {"blocking", blocking_fill, NULL};
const struct mode mode_request = {"request", request_fill, requests_wait};
const struct mode mode_request_tested = {"tested request", request_fill, requests_wait};
const struct mode mode_request_polled = {"polled request", request_fill, requests_wait};

void trial_announce(const struct trial *trial)
{
    const struct recipe *recipe = &trial->recipe;
    const struct operation_traits *traits = &operations[recipe->operation];
    char text[CASE_TEXT_SIZE] = "";
    text_append(text, sizeof text, "%s of %zu %s", traits->name, recipe->count,
                coll_dtype_name(recipe->dtype));
    if (traits->reduces)
        text_append(text, sizeof text, ", %s", coll_op_name(recipe->op));
    if (traits->reduces && recipe->op == COLL_PREMUL_SUM)
        text_append(text, sizeof text, " by %s", recipe->factor_memory->name);
    check_case("%s, root %d, as rank %d of %d, %s+%u to %s+%u%s%s, %s, flags %u", text,
               recipe->root, trial->self->rank, trial->self->size, recipe->memory[SEND]->name,
               recipe->misalignment[SEND], recipe->memory[RECV]->name, recipe->misalignment[RECV],
               recipe->in_place ? ", in place" : "", recipe->scattered ? ", scattered" : "",
               recipe->mode->name, trial->self->flags);
}

static struct recipe recipe_complete(struct test_rank *self, const struct recipe *given)
{
    struct recipe recipe = *given;
    recipe.seed = recipe.seed ? recipe.seed : random_next(&self->common);
    recipe.in_place &= operations[recipe.operation].has_in_place_form;
    recipe.mode = recipe.mode ? recipe.mode : &mode_blocking;
    recipe.factor_memory = recipe.factor_memory ? recipe.factor_memory : &memory_stack;
    bool only_sends = operations[recipe.operation].root_only[SEND] && self->rank == recipe.root;
    for (enum role role = SEND; role < ROLE_COUNT; role++) {
        bool written = recipe.in_place ? !only_sends : role == RECV;
        if (!recipe.memory[role] || (written && recipe.memory[role]->read_only))
            recipe.memory[role] = &memory_heap;
    }
    return recipe;
}

static void trial_allocate(struct trial *trial, enum role role)
{
    const struct recipe *recipe = &trial->recipe;
    const struct blocks *blocks = &trial->blocks[role];
    size_t elements = blocks->count ? blocks->span : min_u64(recipe->count, 4096);
    trial->homes[role] = &trial->buffers[role];
    trial->starts[role] = GUARD_BYTES + recipe->misalignment[role];
    buffer_allocate(trial->homes[role], recipe->memory[role], trial->self->client,
                    trial->starts[role] + elements * coll_dtype_size(recipe->dtype) + GUARD_BYTES);
}

/* In place, the buffer with fewer blocks lies in this rank's block of the other. */
static void trial_allocate_in_place(struct trial *trial)
{
    enum role outer = trial->blocks[RECV].count > trial->blocks[SEND].count ? RECV : SEND;
    enum role inner = outer == SEND ? RECV : SEND;
    int block =
        trial->recipe.operation != ALLTOALL && operations[trial->recipe.operation].per_rank[outer]
            ? trial->self->rank
            : 0;
    trial_allocate(trial, outer);
    trial->homes[inner] = trial->homes[outer];
    trial->starts[inner] = trial->starts[outer] + trial->blocks[outer].offsets[block] *
                                                      coll_dtype_size(trial->recipe.dtype);
}

void trial_prepare(struct trial *trial, struct test_rank *self, const struct recipe *recipe)
{
    memset(trial, 0, offsetof(struct trial, buffers));
    trial->buffers[SEND].memory = trial->buffers[RECV].memory = trial->factor.memory = NULL;
    trial->self = self;
    trial->recipe = recipe_complete(self, recipe);
    trial->data_seed = trial->factor_seed = trial->recipe.seed;
    trial_announce(trial);
    for (enum role role = SEND; role < ROLE_COUNT; role++)
        recipe_blocks(&trial->recipe, self, role, &trial->blocks[role]);
    if (trial->recipe.in_place) {
        trial_allocate_in_place(trial);
    } else {
        trial_allocate(trial, SEND);
        trial_allocate(trial, RECV);
    }
    if (recipe->op == COLL_PREMUL_SUM)
        buffer_allocate(&trial->factor, trial->recipe.factor_memory, self->client,
                        coll_dtype_size(recipe->dtype));
    contents_write(trial);
}

void trial_release(struct trial *trial)
{
    buffer_release(&trial->buffers[SEND]);
    buffer_release(&trial->buffers[RECV]);
    buffer_release(&trial->factor);
}

void trial_refill(struct trial *trial)
{
    random_next(&trial->data_seed);
    /* A captured call keeps the factor that it read from host memory. */
    if (trial->recipe.factor_memory->copy)
        random_next(&trial->factor_seed);
    contents_write(trial);
}

void *trial_pointer(const struct trial *trial, enum role role)
{
    if (trial->recipe.null_if_unused && !trial->blocks[role].count)
        return NULL;
    return trial->homes[role]->base + trial->starts[role];
}

coll_status trial_start(struct trial *trial)
{
    const struct recipe *recipe = &trial->recipe;
    bool plain = recipe->mode == &mode_blocking && !trial->factor.memory && !trial->timeout_ms;
    coll_call calls[ROLE_COUNT];
    for (enum role role = SEND; role < ROLE_COUNT; role++) {
        calls[role] = (coll_call){.size = sizeof(coll_call),
                                  .timeout_ms = trial->timeout_ms,
                                  .factor = trial->factor.memory ? trial->factor.base : NULL};
        recipe->mode->fill(trial, role, &calls[role]);
    }
    trial_announce(trial);
    return recipe_call(
        recipe, trial->self, trial_pointer(trial, SEND), trial_pointer(trial, RECV),
        (const coll_call *[]){plain ? NULL : &calls[SEND], plain ? NULL : &calls[RECV]});
}

coll_status trial_wait(struct trial *trial)
{
    trial_announce(trial);
    return trial->recipe.mode->wait ? trial->recipe.mode->wait(trial) : COLL_OK;
}

void trial_check(struct trial *trial)
{
    trial_announce(trial);
    contents_check(trial, CONTENTS_RESULT);
}

void trial_check_untouched(struct trial *trial)
{
    contents_check(trial, CONTENTS_UNTOUCHED);
}

void trial_check_poisoned(struct trial *trial)
{
    trial_announce(trial);
    contents_check(trial, CONTENTS_POISONED);
}

bool trial_check_whole(struct trial *trial)
{
    bool poisoned = contents_look_poisoned(trial);
    (poisoned ? trial_check_poisoned : trial_check)(trial);
    return !poisoned;
}

void trial_finish(struct trial *trial)
{
    CHECK_OK(trial_wait(trial));
    trial_check(trial);
    trial_release(trial);
}

void trial_run(struct test_rank *self, const struct recipe *recipe)
{
    struct trial trial;
    trial_prepare(&trial, self, recipe);
    CHECK_OK(trial_start(&trial));
    trial_finish(&trial);
}

coll_status trial_attempt(struct test_rank *self, const struct recipe *recipe)
{
    struct trial trial;
    trial_prepare(&trial, self, recipe);
    coll_status status = trial_start(&trial);
    status = status ? status : trial_wait(&trial);
    trial_release(&trial);
    return status;
}

struct trial *trials_allocate(size_t count)
{
    struct trial *trials = malloc(count * sizeof *trials);
    CHECK(trials);
    return trials;
}
