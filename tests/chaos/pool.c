#include "tests/chaos/pool.h"

#include <string.h>

#define SLOTS 4
#define IDLE 0x3c

static struct slot {
    uint8_t *base, *from_heap;
    size_t used; /* by its last call */
} slots[SLOTS];
static size_t slot_bytes, next_slot;

static void slot_check(const struct slot *slot)
{
    if (!slot->used ||
        (slot->base[0] == IDLE && !memcmp(slot->base, slot->base + 1, slot->used - 1)))
        return;
    size_t at = 0;
    while (at < slot->used && slot->base[at] == IDLE)
        at++;
    FAIL("a late write reached byte %zu of %zu of a buffer whose call was over", at, slot->used);
}

void pool_open(coll_client *client, size_t bytes_each)
{
    slot_bytes = bytes_each;
    for (struct slot *slot = slots; slot < slots + SLOTS; slot++)
        if (coll_mem_alloc(client, slot_bytes, COLL_HOST, (void **)&slot->base))
            CHECK((slot->base = slot->from_heap = malloc(slot_bytes)));
}

void pool_check(void)
{
    for (const struct slot *slot = slots; slot < slots + SLOTS; slot++)
        slot_check(slot);
}

void pool_close(void)
{
    pool_check();
    for (struct slot *slot = slots; slot < slots + SLOTS; slot++) {
        free(slot->from_heap);
        *slot = (struct slot){0};
    }
}

static void reused_allocate(struct buffer *buffer)
{
    struct slot *slot = &slots[next_slot++ % SLOTS];
    CHECK(buffer->bytes <= slot_bytes);
    slot_check(slot);
    slot->used = buffer->bytes;
    buffer->base = slot->base;
}

static void reused_release(struct buffer *buffer)
{
    memset(buffer->base, IDLE, buffer->bytes);
}

const struct memory memory_reused = {"reused coll_mem_alloc", reused_allocate, reused_release, NULL,
                                     false};
