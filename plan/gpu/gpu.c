#include "plan/gpu/gpu.h"

#include "kernels/describe.h"

/* Enough to fill the links between GPUs, and leave most of each GPU to the application. */
#define LONE_RANK_CHANNELS 32
#define MOST_MAILBOXES 256
/* Of one inbox, for collectives' bulk data and for that of sends. */
#define BULK_BYTES (12 * MIB)
#define SLOT_BYTES (7 * MIB)
/* On a shared GPU, all inboxes together should stay near the size of its cache. */
#define SHARED_GPU_BYTES (64 * MIB)
#define PINNED_BYTES (2 * MIB)
#define LONGEST_CHUNK (64 * KIB)
#define LONGEST_SLOT_CHUNK (256 * KIB)
/* With less, another channel costs more than it saves. */
#define SHORTEST_CHUNK (2 * KIB)
#define SHORTEST_SLOT_CHUNK (32 * KIB)
/* Lines double the bytes on a link, which beyond this costs more than a fence. */
#define MOST_LINE_BYTES (512 * KIB)
#define MOST_TRANSFER_LINE_BYTES (128 * KIB)
#define SLOT_LINE_DATA (16 * KIB)
#define CHUNK_UNIT 512

static uint64_t power_of_two_ceiling(uint64_t value)
{
    return power_of_two_floor(2 * value - 1);
}

/*
 * Blocks wait for other ranks' blocks, so on a shared GPU they must not keep those off it. Two
 * calls of all ranks fit together. And a call that lacks one rank leaves some multiprocessors
 * empty, since that rank may be in a kernel that needs whole ones.
 */
static uint32_t machine_channels(const struct gpu_machine *machine)
{
    uint64_t most = LONE_RANK_CHANNELS;
    if (machine->sharers > 1)
        most = min_u64(machine->processors * 7 / 8 / (machine->sharers - 1), MAX_CHANNELS);
    most = min_u64(most, MOST_MAILBOXES / max_u64(machine->size - 1, 1));
    most = min_u64(most, machine->processors * DIRECT_BLOCKS_PER_PROCESSOR / 2 / machine->sharers);
    most = min_u64(most, machine->most_channels ? machine->most_channels : MAX_CHANNELS);
    return (uint32_t)power_of_two_floor(max_u64(most, 1));
}

static uint32_t chunk_within(uint64_t bytes, uint64_t most)
{
    return (uint32_t)max_u64(min_u64(bytes, most) / KIB * KIB, KIB);
}

struct inbox_layout plan_inbox(const struct gpu_machine *machine)
{
    uint32_t size = machine->size, channels = machine_channels(machine);
    uint64_t limit = machine->pinned ? PINNED_BYTES : SHARED_GPU_BYTES / machine->sharers;
    uint64_t mailboxes = channels * max_u64(size - 1, 1);
    uint32_t slots = size <= 4 ? MAX_SLOTS : size <= 8 ? MAX_SLOTS / 2 : MAX_SLOTS / 8;
    return (struct inbox_layout){
        .size = size,
        .channels = channels,
        .line_data = (uint32_t)min_u64(LINE_BUFFER_BYTES / power_of_two_ceiling(size), 8 * KIB),
        .chunk = chunk_within(min_u64(BULK_BYTES, limit) / (4 * mailboxes), LONGEST_CHUNK),
        .slots = slots,
        .slot_line_data = SLOT_LINE_DATA,
        .slot_chunk = chunk_within(min_u64(SLOT_BYTES, limit) / size / slots, LONGEST_SLOT_CHUNK),
        .one_gpu = machine->sharers == size && !machine->pinned};
}

bool plan_allows_transfers(const struct gpu_machine *machine)
{
    return 2 * machine->size * machine->sharers <=
           machine->processors * DIRECT_BLOCKS_PER_PROCESSOR;
}

static void plan_arithmetic(struct device_call *call, const struct signature *signature)
{
    struct reduce_job job = {.dtype = signature->dtype};
    call->format = (uint8_t)job_format(&job);
    if (!signature_traits(signature)->reduces)
        return;
    bool averages = signature->op == COLL_AVG, has_factor = signature->op == COLL_PREMUL_SUM;
    call->operation = averages || has_factor ? COLL_SUM : signature->op;
    call->flags |= CALL_REDUCES | (job_recipe(&job).is_signed ? CALL_SIGNED : 0) |
                   (averages ? CALL_AVERAGES : 0) | (has_factor ? CALL_HAS_FACTOR : 0) |
                   (averages && signature->dtype == COLL_FLOAT16 ? CALL_SATURATES : 0);
}

static void plan_transfer(struct device_call *call, const struct inbox_layout *layout,
                          uint64_t bytes)
{
    if (bytes <= MOST_TRANSFER_LINE_BYTES && bytes <= (uint64_t)layout->slots * SLOT_LINE_DATA) {
        call->flags |= CALL_LINES;
        call->chunk = layout->slot_line_data;
        return;
    }
    uint64_t share = round_up(divide_up(bytes, layout->slots), CHUNK_UNIT);
    call->chunk = (uint32_t)min_u64(max_u64(share, SHORTEST_SLOT_CHUNK), layout->slot_chunk);
}

/* A block's threads take one line of each peer in a pass, and have four passes in flight. */
static bool plan_lines(struct device_call *call, const struct inbox_layout *layout, uint64_t bytes)
{
    uint64_t pass = DIRECT_THREADS / power_of_two_ceiling(layout->size) * LINE_DATA;
    uint64_t chunk = bytes <= 2 * pass ? 2 * pass : pass;
    if (bytes > layout->channels * chunk)
        chunk = round_up(divide_up(bytes, layout->channels), 4 * pass);
    chunk = min_u64(chunk, layout->line_data);
    if (bytes > layout->channels * chunk || bytes * (layout->size - 1) > MOST_LINE_BYTES)
        return false;
    call->flags |= CALL_LINES;
    call->chunk = (uint32_t)chunk;
    call->channels = (uint8_t)max_u64(divide_up(bytes, chunk), 1);
    return true;
}

/* Between two ranks, splitting would save nothing. */
static void plan_bulk(struct device_call *call, const struct inbox_layout *layout, uint64_t bytes)
{
    bool one_block = !(call->flags & (CALL_INPUT_PER_RANK | CALL_OUTPUT_PER_RANK));
    uint64_t most = 2 * (uint64_t)layout->chunk;
    if (one_block && layout->size > 2) {
        call->algorithm = ALGORITHM_SPLIT;
        bytes = divide_up(bytes, layout->size - (call->senders != call->receivers));
        bytes = round_up(bytes, 128);
        most = layout->chunk;
    }
    uint64_t rounds = divide_up(bytes, layout->channels * most);
    uint64_t share = round_up(divide_up(bytes, layout->channels * rounds), CHUNK_UNIT);
    call->chunk = (uint32_t)min_u64(max_u64(share, SHORTEST_CHUNK), most);
    call->channels = (uint8_t)min_u64(divide_up(bytes, call->chunk), layout->channels);
}

static uint32_t party_ranks(enum party party, uint32_t size, uint32_t root)
{
    uint32_t ranks = 0;
    for (uint32_t rank = 0; party != PARTY_NONE && rank < size; rank++)
        ranks |= (uint32_t)party_includes(party, rank, root) << rank;
    return ranks;
}

void plan_device_call(struct device_call *call, const struct inbox_layout *layout,
                      const struct signature *signature)
{
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t bytes = signature->count * dtype_size(signature->dtype);
    *call = (struct device_call){
        .bytes = {bytes, bytes}, .kept = NO_RANK, .totals = signature->collective};
    memcpy(call->signature, signature, sizeof call->signature);
    plan_arithmetic(call, signature);
    if (signature->collective == COLLECTIVE_TRANSFER) {
        plan_transfer(call, layout, bytes);
        return;
    }
    call->senders = party_ranks(traits->party[SIDE_INPUT], layout->size, signature->root);
    call->receivers = party_ranks(traits->party[SIDE_OUTPUT], layout->size, signature->root);
    call->flags |= (traits->per_rank[SIDE_INPUT] ? CALL_INPUT_PER_RANK : 0) |
                   (traits->per_rank[SIDE_OUTPUT] ? CALL_OUTPUT_PER_RANK : 0);
    if (traits->counts == COUNTS_PRIVATE) {
        call->flags |= CALL_PRIVATE_COUNTS;
        call->chunk = layout->chunk;
        call->channels = (uint8_t)layout->channels;
    } else if (!plan_lines(call, layout, bytes)) {
        plan_bulk(call, layout, bytes);
    }
}

/* With two slots for each block, the sender fills one while the receiver empties the other. */
uint32_t plan_transfer_blocks(const struct inbox_layout *layout, uint64_t chunks, uint32_t batches)
{
    uint64_t most = chunks <= layout->slots ? chunks : layout->slots / 2;
    return (uint32_t)max_u64(min_u64(most, layout->channels / batches), 1);
}
