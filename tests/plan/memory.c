#include "tests/plan/memory.h"

#define REGION_SHIFT 36

/* Segments that were split from one share the tail of its list. */
struct reader {
    const struct event *event;
    const struct reader *next;
};

/* Bytes with one history. It ends where the next starts; the last is an empty sentinel. */
struct segment {
    uint64_t start;
    struct term term;
    bool writable;
    const struct event *writer;
    const struct reader *readers; /* since that write */
};

struct span {
    struct region *region;
    struct segment *first, *end;
};

char *memory_add(struct world *world, const struct region *region, struct actor *keeper)
{
    struct region *added = world_allocate(world, 1, sizeof *added);
    *added = *region;
    added->segments = world_grow(world, NULL, &added->segment_room, sizeof *added->segments);
    added->segments[1].start = region->bytes;
    added->segment_count = region->bytes ? 2 : 1;
    if (keeper) {
        added->next = keeper->regions;
        keeper->regions = added;
    }
    world->regions[world->region_count++] = added;
    return (char *)((uintptr_t)world->region_count << REGION_SHIFT);
}

struct region *memory_region(struct world *world, const void *address)
{
    uintptr_t number = (uintptr_t)address >> REGION_SHIFT;
    if (!number || number > world->region_count)
        world_fail(world, VERDICT_BOUNDS, "address %p lies in no buffer", address);
    return world->regions[number - 1];
}

/* Returns the index of the segment that starts at the offset, making one if need be. */
static size_t region_split(struct world *world, struct region *region, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = region->segment_count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(region->segments[middle].start <= offset ? &low : &high) = middle;
    }
    if (region->segments[low].start == offset)
        return low;
    if (region->segment_count == region->segment_room)
        region->segments =
            world_grow(world, region->segments, &region->segment_room, sizeof *region->segments);
    struct segment *at = &region->segments[low];
    memmove(at + 1, at, (region->segment_count++ - low) * sizeof *at);
    at[1].term.position += offset - at->start;
    at[1].start = offset;
    return low + 1;
}

static struct span span_of(struct world *world, const void *address, uint64_t bytes)
{
    struct region *region = memory_region(world, address);
    uint64_t offset = (uintptr_t)address & (((uintptr_t)1 << REGION_SHIFT) - 1);
    uint64_t ring = region->ring_bytes;
    if (!range_fits(offset, bytes, region->bytes) ||
        (ring && !range_fits(offset % ring, bytes, ring)))
        world_fail(world, VERDICT_BOUNDS, "%llu bytes at %llu do not fit the %s %u",
                   (unsigned long long)bytes, (unsigned long long)offset, region->name,
                   region->owner);
    size_t first = region_split(world, region, offset);
    bool whole = bytes && region->segments[first + 1].start == offset + bytes;
    size_t end = whole ? first + 1 : region_split(world, region, offset + bytes);
    return (struct span){region, &region->segments[first], &region->segments[end]};
}

static void span_fill(struct span span, struct term term)
{
    for (struct segment *segment = span.first; segment < span.end; segment++) {
        segment->term = term;
        segment->term.position += segment->start - span.first->start;
    }
}

/* Steps are carried out block by block, so what is read must be one run of elements. */
static struct term span_term(struct world *world, struct span span)
{
    const struct segment *first = span.first;
    for (const struct segment *segment = first; segment < span.end; segment++) {
        if (!segment->term.width)
            world_fail(world, VERDICT_UNWRITTEN, "byte %llu of the %s %u was never written",
                       (unsigned long long)segment->start, span.region->name, span.region->owner);
        if (segment->term.arithmetic != first->term.arithmetic ||
            segment->term.position - first->term.position != segment->start - first->start)
            world_fail(world, VERDICT_MISPLACED, "byte %llu of the %s %u belongs elsewhere",
                       (unsigned long long)segment->start, span.region->name, span.region->owner);
    }
    return first->term;
}

void memory_fill(struct world *world, const void *address, uint64_t bytes, struct term term)
{
    span_fill(span_of(world, address, bytes), term);
}

void memory_allow_writes(struct world *world, const void *address, uint64_t bytes)
{
    struct span span = span_of(world, address, bytes);
    for (struct segment *segment = span.first; segment < span.end; segment++)
        segment->writable = true;
}

struct term memory_peek(struct world *world, const void *address, uint64_t bytes)
{
    return span_term(world, span_of(world, address, bytes));
}

static struct span span_access(const struct event *event, const void *address, uint64_t bytes,
                               bool writes)
{
    const struct actor *actor = event->actor;
    struct span span = span_of(actor->world, address, bytes);
    const struct region *region = span.region;
    const struct actor *only = writes ? region->only_writer : region->only_reader;
    if (region->node != actor->node || (only && only != actor))
        world_fail(actor->world, VERDICT_UNREACHABLE, "%s touches the private %s %u",
                   event_name(event).text, region->name, region->owner);
    if (region->released)
        world_fail(actor->world, VERDICT_OUTLIVED, "%s touches the %s %u, which has finished",
                   event_name(event).text, region->name, region->owner);
    return span;
}

static void require_order(const struct region *region, const struct event *earlier,
                          const struct event *later)
{
    if (earlier && earlier != later && !event_precedes(earlier, later))
        world_fail(later->actor->world, later->step ? VERDICT_RACE : VERDICT_OUTLIVED,
                   "nothing orders %s and %s on the %s %u", event_name(earlier).text,
                   event_name(later).text, region->name, region->owner);
}

static void segment_claim(const struct region *region, struct segment *segment,
                          const struct event *event)
{
    require_order(region, segment->writer, event);
    for (const struct reader *reader = segment->readers; reader; reader = reader->next)
        require_order(region, reader->event, event);
    segment->writer = event;
    segment->readers = NULL;
}

struct term memory_read(const struct event *event, const void *address, uint64_t bytes)
{
    struct world *world = event->actor->world;
    struct span span = span_access(event, address, bytes, false);
    for (struct segment *segment = span.first; segment < span.end; segment++) {
        require_order(span.region, segment->writer, event);
        struct reader *reader = world_allocate(world, 1, sizeof *reader);
        *reader = (struct reader){event, segment->readers};
        segment->readers = reader;
    }
    return span_term(world, span);
}

void memory_write(const struct event *event, const void *address, uint64_t bytes, struct term term)
{
    struct world *world = event->actor->world;
    struct span span = span_access(event, address, bytes, true);
    if (span.region->inherited && !event->thread->has_waited)
        world_fail(world, VERDICT_RACE, "%s writes the %s %u before the ranks have met",
                   event_name(event).text, span.region->name, span.region->owner);
    world->outcome->tallies[TALLY_RING_LAPS] += span.region->ring_bytes && span.first->writer;
    for (struct segment *segment = span.first; segment < span.end; segment++) {
        if (!segment->writable)
            world_fail(world, VERDICT_FORBIDDEN_WRITE, "%s writes byte %llu of the %s %u",
                       event_name(event).text, (unsigned long long)segment->start,
                       span.region->name, span.region->owner);
        segment_claim(span.region, segment, event);
    }
    span_fill(span, term);
}

void memory_release(const struct event *end)
{
    for (struct region *region = end->actor->regions; region; region = region->next) {
        for (size_t i = 0; i < region->segment_count; i++)
            segment_claim(region, &region->segments[i], end);
        region->released = true;
    }
}
