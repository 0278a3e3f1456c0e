#include "plan/gpu/work_list.h"

#include "proto/request.h"

#define EXTENT_WORDS (sizeof(struct device_extent) / sizeof(u64))
/* At worst, a call has a batch, a tally, an entry's word and its extents' places to itself. */
#define CALL_MOST_WORDS (BATCH_WORDS + CALL_WORDS + 2 + SIDE_COUNT)
/* Of one call, within a batch. */
#define MOST_EXTENT_WORDS (BATCH_MOST_WORDS * 3 / 4)
/* Of a batch of small messages. With more it takes the long path, where waiting ones exit early. */
#define MOST_SIMPLE_BLOCKS 8

bool work_list_init(struct work_list *list, uint32_t queues, size_t calls, size_t extents)
{
    list->count = CALL_WORDS + queues * BATCH_WORDS;
    list->has_base = list->stays = false;
    list->opened = 0;
    size_t most = list->count + calls * CALL_MOST_WORDS + extents * EXTENT_WORDS;
    list->words = most <= ARRAY_SIZE(list->few) ? list->few : malloc(most * sizeof(u64));
    if (list->words)
        list->base = memset(list->words + queues * BATCH_WORDS, 0, sizeof(struct device_call));
    return list->words;
}

void work_list_clear(struct work_list *list)
{
    if (list->words != list->few)
        free(list->words);
}

static void batch_open(struct work_list *list, size_t at, const struct device_batch *like)
{
    list->last = (struct device_batch *)&list->words[at];
    *list->last = (struct device_batch){like->comm,
                                        .ticket = like->ticket,
                                        .first_word = (u32)list->count,
                                        .op_queue = like->op_queue,
                                        .peer = like->peer,
                                        .flags = like->flags};
}

void work_list_open(struct work_list *list, struct device_batch batch)
{
    batch_open(list, list->opened++ * BATCH_WORDS, &batch);
    list->first = list->last;
    list->needs = (struct queue_needs){.only_offers = true};
}

/* The number of the next word, within the last batch. */
static uint32_t batch_end(const struct work_list *list)
{
    return (uint32_t)(CALL_WORDS + list->count - list->last->first_word);
}

static void batch_close(struct work_list *list)
{
    struct device_batch *batch = list->last;
    memcpy(&list->words[list->count], list->tallies, batch->tally_count * sizeof(u64));
    list->count += batch->tally_count;
    list->entries[batch->call_count] = 0;
    for (uint32_t i = 0; i < batch->call_count; i += 2)
        list->words[list->count++] = list->entries[i] | (u64)list->entries[i + 1] << 32;
    batch->word_count = (u16)(list->count - batch->first_word);
}

static void batch_continue(struct work_list *list)
{
    struct device_batch like = *list->last;
    batch_close(list);
    list->last->flags |= BATCH_CONTINUES;
    list->stays = true;
    like.flags &= ~BATCH_FOLLOWS_HOST;
    list->count += BATCH_WORDS;
    batch_open(list, list->count - BATCH_WORDS, &like);
}

static size_t extent_words(const struct listed_call *listed)
{
    size_t words = 0;
    for (int side = 0; side < SIDE_COUNT; side++)
        words += listed->shapes[side].extents ? listed->shapes[side].blocks * EXTENT_WORDS : 0;
    return words;
}

static bool batch_has_room(const struct work_list *list, size_t extent_words)
{
    const struct device_batch *batch = list->last;
    size_t words = batch_end(list) + CALL_WORDS + batch->tally_count + batch->call_count / 2 + 2;
    return words + extent_words <= BATCH_MOST_WORDS && batch->call_count < BATCH_MOST_CALLS;
}

/* Returns the word of the list at which they begin, or 0 if there are none. */
static size_t extents_write(struct work_list *list, const struct listed_call *listed, int side)
{
    const struct shape *shape = &listed->shapes[side];
    size_t first = list->count, element = dtype_size(listed->signature->dtype);
    for (uint32_t block = 0; shape->extents && block < shape->blocks; block++) {
        list->words[list->count++] = shape->extents[block].offset * element;
        list->words[list->count++] = shape->extents[block].count * element;
    }
    return first < list->count ? first : 0;
}

static void extents_add_to_batch(struct work_list *list, const struct listed_call *listed)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        uint32_t first = batch_end(list);
        listed->call->extents[side] = (u16)(extents_write(list, listed, side) ? first : 0);
    }
}

/* They precede the words of the last batch, which has none yet. */
static void extents_add_to_list(struct work_list *list, const struct listed_call *listed)
{
    size_t places[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++)
        places[side] = extents_write(list, listed, side);
    list->last->first_word = (u32)list->count;
    list->stays = true;
    listed->call->flags |= CALL_LISTS_EXTENTS;
    for (int side = 0; side < SIDE_COUNT; side++) {
        listed->call->extents[side] = (u16)(places[side] ? batch_end(list) : 0);
        list->words[list->count++] = places[side];
    }
}

static void entry_add(struct work_list *list, const struct device_call *call)
{
    u64 words[CALL_WORDS], *next = &list->words[list->count];
    const u64 *base = list->base;
    uint32_t entry = batch_end(list) << 16;
    memcpy(words, call, sizeof words);
    if (!list->has_base)
        memcpy(list->base, words, sizeof words);
    list->has_base = true;
#pragma GCC unroll 16
    for (uint32_t word = 0; word < CALL_WORDS; word++) {
        if (words[word] == base[word])
            continue;
        *next++ = words[word];
        entry |= 1U << word;
    }
    list->count = (size_t)(next - list->words);
    list->entries[list->last->call_count++] = entry;
}

static void tally_add(struct work_list *list, const struct listed_call *listed)
{
    struct device_batch *batch = list->last;
    uint8_t totals = batch->op_queue == COLLECTIVE_OP_QUEUE
                         ? listed->signature->collective
                         : (uint8_t)transfer_totals(batch->op_queue);
    uint32_t i = 0;
    while (i < batch->tally_count && list->tallies[i].totals != totals)
        i++;
    if (i == batch->tally_count)
        list->tallies[batch->tally_count++] = (struct tally){.totals = totals};
    list->tallies[i].calls++;
    list->tallies[i].bytes += shapes_bytes(listed->shapes, listed->signature->dtype);
}

static void needs_add(struct queue_needs *needs, const struct device_batch *batch,
                      const struct device_call *call)
{
    bool pulls = call->algorithm != ALGORITHM_PLAN && call->offered_chunk;
    needs->chunks += call->rounds;
    needs->channels = (uint32_t)max_u64(needs->channels, call->channels);
    needs->span = (uint32_t)max_u64(needs->span, batch->call_count + call->channels);
    needs->has_bulk |=
        !(call->flags & (CALL_LINES | CALL_HAS_SCRIPT)) || call->flags & CALL_MEASURED;
    needs->has_scripts |= call->flags & CALL_HAS_SCRIPT;
    needs->may_pull |= pulls;
    needs->only_offers &= pulls && call->header[HEADER_EXTRA];
}

void work_list_add(struct work_list *list, const struct listed_call *listed)
{
    struct device_call *call = listed->call;
    size_t extents = extent_words(listed);
    bool fit = extents <= MOST_EXTENT_WORDS;
    if (listed->waits || (fit ? !batch_has_room(list, extents) : list->last->call_count))
        batch_continue(list);
    if (fit)
        extents_add_to_batch(list, listed);
    else
        extents_add_to_list(list, listed);
    needs_add(&list->needs, list->last, call);
    entry_add(list, call);
    tally_add(list, listed);
    list->last->serial = listed->serial;
}

/* A block holds two slots at a time, so both ends together must leave one free. */
static uint64_t ring_blocks(const struct queue_needs *needs, const struct inbox_layout *layout)
{
    if (needs->only_offers)
        return 1;
    return needs->chunks <= layout->slots ? needs->chunks : layout->slots * 3 / 8;
}

/* For a simple batch. See kernels/direct/quick.h. */
static bool batch_is_quick(const struct work_list *list, const struct device_batch *batch)
{
    struct device_call call;
    memcpy(&call, list->base, sizeof call);
    return list->base == list->words + BATCH_WORDS && batch->op_queue == COLLECTIVE_OP_QUEUE &&
           batch->call_count == 1 && !call.extents[SIDE_INPUT] && !call.extents[SIDE_OUTPUT] &&
           call.bytes[SIDE_INPUT] && call.bytes[SIDE_INPUT] == call.bytes[SIDE_OUTPUT] &&
           !(call.flags & CALL_FACTOR_IS_ADDRESS) &&
           ((uintptr_t)call.input | (uintptr_t)call.output | call.bytes[SIDE_INPUT]) % LINE_DATA ==
               0;
}

void work_list_close(struct work_list *list, const struct inbox_layout *layout, uint32_t share,
                     bool expects_offers)
{
    const struct queue_needs *needs = &list->needs;
    struct device_batch *batch = list->first;
    uint64_t width = needs->channels, blocks = min_u64(needs->span, layout->channels);
    bool is_simple = blocks == needs->span && (batch->call_count == 1 || width == 1);
    if (batch->op_queue != COLLECTIVE_OP_QUEUE) {
        bool pulls = expects_offers && needs->may_pull && op_queue_receives(batch->op_queue);
        width =
            min_u64(batch->peer == REMOTE_PEER ? needs->chunks : ring_blocks(needs, layout), share);
        blocks = pulls ? share : width;
        is_simple = batch->call_count == 1
                        ? blocks == needs->chunks
                        : batch->call_count == needs->chunks && batch->peer != REMOTE_PEER &&
                              blocks <= MOST_SIMPLE_BLOCKS;
    }
    batch_close(list);
    if (is_simple && !needs->has_bulk && batch->call_count &&
        !(batch->flags & (BATCH_FOLLOWS_HOST | BATCH_OF_HOST)))
        batch->flags |= BATCH_IS_SIMPLE | (needs->has_scripts            ? BATCH_IS_SCRIPTED
                                           : batch_is_quick(list, batch) ? BATCH_IS_QUICK
                                                                         : 0);
    for (;; batch = (struct device_batch *)&list->words[batch->first_word + batch->word_count]) {
        batch->blocks = (u8)max_u64(blocks, 1);
        batch->width = (u8)max_u64(width, 1);
        if (batch == list->last)
            return;
    }
}
