/* Symbolic memory. Regions lie far apart, so an address names its region even when out of bounds.
 */
#pragma once

#include "tests/plan/order.h"

struct region {
    const char *name;
    uint32_t owner; /* a rank, or for a daemon's scratch its node */
    const struct node *node;
    const struct actor *only_reader, *only_writer; /* or NULL: all of the node's actors may */
    int16_t device;
    bool pinned, released;
    bool inherited; /* until the ranks have met, one may still be reading it for the last call */
    uint64_t bytes;
    uint64_t ring_bytes; /* of each block; 0 unless it holds rings */

    struct region *next; /* of its keeper's */
    struct segment *segments;
    size_t segment_count, segment_room;
};

/* Returns its address. It starts unwritten and read-only, and lasts until the keeper, if any, ends.
 */
char *memory_add(struct world *world, const struct region *region, struct actor *keeper);
struct region *memory_region(struct world *world, const void *address);

/* For setting up and checking; these are not accesses. */
void memory_fill(struct world *world, const void *address, uint64_t bytes, struct term term);
void memory_allow_writes(struct world *world, const void *address, uint64_t bytes);
struct term memory_peek(struct world *world, const void *address, uint64_t bytes);

struct term memory_read(const struct event *event, const void *address, uint64_t bytes);
void memory_write(const struct event *event, const void *address, uint64_t bytes, struct term term);

/* The end of an actor: every access to its regions must precede it. */
void memory_release(const struct event *end);
