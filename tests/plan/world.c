#include "tests/plan/world.h"

#include <stdarg.h>
#include <stdio.h>

#define SLAB_BYTES (64 * KIB)

struct slab {
    struct slab *next;
    size_t used, size;
    _Alignas(16) char bytes[];
};

/* Kept from earlier worlds: faulting in fresh pages would take a third of the time. */
static struct slab *spare_slabs;

static struct slab *slab_take(size_t bytes)
{
    struct slab *slab = spare_slabs;
    if (slab && bytes <= SLAB_BYTES) {
        spare_slabs = slab->next;
        return slab;
    }
    size_t size = max_u64(bytes, SLAB_BYTES);
    slab = malloc(sizeof *slab + size);
    if (!slab)
        abort();
    slab->size = size;
    return slab;
}

static void slab_return(struct slab *slab)
{
    if (slab->size > SLAB_BYTES) {
        free(slab);
        return;
    }
    slab->next = spare_slabs;
    spare_slabs = slab;
}

void *world_allocate(struct world *world, size_t count, size_t size)
{
    size_t bytes = round_up(count * size, 16);
    struct slab *slab = world->slabs;
    if (!slab || !range_fits(slab->used, bytes, slab->size)) {
        slab = slab_take(bytes);
        slab->used = 0;
        slab->next = world->slabs;
        world->slabs = slab;
    }
    slab->used += bytes;
    return memset(slab->bytes + slab->used - bytes, 0, bytes);
}

void *world_grow(struct world *world, const void *items, size_t *room, size_t size)
{
    size_t before = *room;
    *room = 2 * before + 4;
    void *larger = world_allocate(world, *room, size);
    return before ? memcpy(larger, items, before * size) : larger;
}

void world_clear(struct world *world)
{
    for (uint32_t i = 0; i < world->actor_count; i++)
        plan_clear(&world->actors[i].plan);
    placement_clear(&world->placement);
    while (world->slabs) {
        struct slab *slab = world->slabs;
        world->slabs = slab->next;
        slab_return(slab);
    }
}

uint64_t world_random(struct world *world, uint64_t limit)
{
    return hash_mix(world->scenario->seed, world->random++) % limit;
}

void world_schedule(struct world *world, struct actor *actor, struct event *event)
{
    if (world->task_count == world->task_room)
        world->tasks = world_grow(world, world->tasks, &world->task_room, sizeof *world->tasks);
    world->tasks[world->task_count++] = (struct task){actor, event};
}

void actor_wake(struct actor *actor)
{
    if (!actor->ready && !actor->finished)
        world_schedule(actor->world, actor, NULL);
    actor->ready = true;
}

const char *actor_role_name(const struct actor *actor)
{
    return actor->role == ROLE_DAEMON ? "node" : "rank";
}

void world_fail(struct world *world, enum verdict verdict, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(world->outcome->text, sizeof world->outcome->text, format, arguments);
    va_end(arguments);
    world->outcome->verdict = verdict;
    longjmp(world->escape, 1);
}
