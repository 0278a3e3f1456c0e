#include "plan/gpu/gpu.h"

#include "kernels/describe.h"

/* Enough to fill the links between GPUs, and leave most of each GPU to the application. */
#define LONE_RANK_CHANNELS 32
#define MOST_MAILBOXES 256
/* Of one inbox, for collectives' bulk data and for that of sends. */
#define BULK_BYTES (12 * MIB)
#define RING_BYTES (9 * MIB)
#define PINNED_BYTES (4 * MIB)
/* Of a GPU's cache, for the inboxes of all ranks on it. */
#define CACHED_BYTES (28 * MIB)
#define LONGEST_CACHED_CHUNK (16 * KIB)
/* A block's workers have so much in flight. */
#define PASS_BYTES (56 * KIB)
/* What they have in flight of each input, when they sum those of over four ranks. */
#define SUM_PASS_BYTES (PASS_BYTES / 8)
#define LONGEST_CHUNK PASS_BYTES
#define LONGEST_SLOT_CHUNK (2 * PASS_BYTES)
#define OFFERED_CHUNK (20 * PASS_BYTES)
/* With less, another channel costs more than it saves. */
#define SHORTEST_CHUNK (2 * KIB)
#define SHORTEST_SLOT_CHUNK (PASS_BYTES / 2)
/* Lines double the bytes on a link, which beyond this costs more than a fence. */
#define MOST_LINE_BYTES (1 * MIB)
#define MOST_TRANSFER_LINE_BYTES (64 * KIB)
#define FEWEST_SLOTS 8
#define MOST_SLOTS 64
#define SLOT_LINE_DATA (8 * KIB)
/* Of the larger buffer: from here, fewer copies are worth more signals. */
#define LARGE_BYTES (4 * MIB)
#define LARGE_OWN_BYTES (256 * KIB) /* of a send to the rank itself */
#define CHUNK_UNIT 512
#define TILE_UNIT (4 * KIB) /* Whole tiles take the fewest instructions. */

static uint64_t power_of_two_ceiling(uint64_t value)
{
    return power_of_two_floor(2 * value - 1);
}

uint32_t plan_room(const struct gpu_machine *machine)
{
    return machine->processors * DIRECT_BLOCKS_PER_PROCESSOR / machine->sharers;
}

/*
 * A call takes at most half of the room. And one that lacks a rank leaves some multiprocessors
 * empty, since that rank may be in a kernel that needs whole ones.
 */
static uint32_t machine_channels(const struct gpu_machine *machine)
{
    uint64_t most = LONE_RANK_CHANNELS;
    if (machine->sharers > 1)
        most = min_u64(machine->processors * 7 / 8 / (machine->sharers - 1), MAX_CHANNELS);
    most = min_u64(most, MOST_MAILBOXES / max_u64(machine->size - 1, 1));
    most = min_u64(most, plan_room(machine) / 2);
    most = min_u64(most, machine->most_channels ? machine->most_channels : MAX_CHANNELS);
    return (uint32_t)power_of_two_floor(max_u64(most, 1));
}

static uint32_t chunk_within(uint64_t bytes, uint64_t most)
{
    uint64_t chunk = min_u64(bytes, most), unit = chunk >= 2 * TILE_UNIT ? TILE_UNIT : CHUNK_UNIT;
    return (uint32_t)max_u64(chunk / unit * unit, KIB);
}

static void plan_mailboxes(struct inbox_layout *layout, const struct gpu_machine *machine)
{
    layout->channels = machine_channels(machine);
    uint32_t mailboxes = layout->channels * (machine->size - 1);
    uint64_t chunks = max_u64(mailboxes, 1) * BULK_SLOTS * 2;
    layout->line_data =
        (uint32_t)min_u64(LINE_BUFFER_BYTES / power_of_two_ceiling(machine->size), 16 * KIB);
    layout->chunk =
        chunk_within((machine->pinned ? PINNED_BYTES : BULK_BYTES) / chunks, LONGEST_CHUNK);
    uint64_t cached = machine->sharers > 1
                          ? min_u64(CACHED_BYTES / machine->sharers / chunks, LONGEST_CACHED_CHUNK)
                          : layout->chunk;
    layout->cached_chunk = chunk_within(cached, layout->chunk);
    layout->mailbox_bytes = mailbox_half(layout, 2) + BULK_SLOTS * 2 * layout->chunk;
    layout->rings_start = mailboxes * layout->mailbox_bytes;
}

/* Many slots let many blocks serve one peer. A shared GPU has few to spare, and gains from long
 * chunks. */
static void plan_rings(struct inbox_layout *layout, const struct gpu_machine *machine)
{
    uint64_t bytes = (machine->pinned ? PINNED_BYTES : RING_BYTES) / machine->size;
    uint64_t slots = machine->size > 8   ? FEWEST_SLOTS
                     : machine->size > 2 ? MOST_SLOTS / max_u64(machine->sharers, 2)
                                         : MOST_SLOTS;
    layout->slots = (uint32_t)power_of_two_floor(slots);
    layout->slot_line_data = SLOT_LINE_DATA;
    layout->slot_chunk = chunk_within(bytes / layout->slots, LONGEST_SLOT_CHUNK);
    layout->slot_bytes = slot_bulk(layout) + layout->slot_chunk;
}

struct inbox_layout plan_inbox(const struct gpu_machine *machine)
{
    struct inbox_layout layout = {.size = machine->size,
                                  .ranks = machine->size,
                                  .one_gpu = machine->sharers == machine->size && !machine->pinned};
    plan_mailboxes(&layout, machine);
    plan_rings(&layout, machine);
    return layout;
}

/* A channel is idle while its round is on the network, so a GPU with peers to serve needs more. */
struct inbox_layout plan_inbox_across(const struct gpu_machine *machine, uint32_t ranks,
                                      uint64_t scratch_bytes)
{
    struct inbox_layout layout = plan_inbox(machine);
    bool few = machine->size == 1 || machine->sharers > 1 || machine->pinned;
    layout.ranks = ranks;
    layout.channels = (uint32_t)min_u64(layout.channels, COLLECTIVE_BERTHS / (few ? 2 : 1));
    layout.line_data = layout.chunk = layout.cached_chunk = 0;
    layout.mailbox_bytes = mailbox_half(&layout, 2);
    layout.rings_start = layout.channels * (machine->size - 1) * layout.mailbox_bytes;
    layout.scratch_bytes = (uint32_t)scratch_bytes;
    return layout;
}

bool plan_allows_transfers(const struct gpu_machine *machine)
{
    return 2 * machine->size <= plan_room(machine);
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
                   (call->operation == COLL_SUM && !has_factor && format_has_long_sums(call->format)
                        ? CALL_PLAIN_SUM
                        : 0) |
                   (averages && signature->dtype == COLL_FLOAT16 ? CALL_SATURATES : 0);
}

static void plan_transfer(struct device_call *call, const struct inbox_layout *layout,
                          uint64_t bytes)
{
    uint64_t share = round_up(divide_up(bytes, layout->slots), TILE_UNIT);
    call->chunk = (uint32_t)min_u64(max_u64(share, SHORTEST_SLOT_CHUNK), layout->slot_chunk);
    if (bytes <= MOST_TRANSFER_LINE_BYTES) {
        call->flags |= CALL_LINES;
        call->chunk = layout->slot_line_data;
    }
    call->rounds = (uint32_t)max_u64(divide_up(bytes, call->chunk), 1);
    call->offered_chunk = bytes >= LARGE_BYTES ? OFFERED_CHUNK : 0;
}

/* A block takes at least what its threads have in flight at once. */
static bool plan_lines(struct device_call *call, const struct inbox_layout *layout, uint64_t bytes)
{
    uint32_t workers = DIRECT_WORKERS / layout->size;
    uint64_t pass = (uint64_t)workers * LINE_DEPTH * LINE_DATA / 16 * 16;
    uint64_t chunk =
        min_u64(max_u64(round_up(divide_up(bytes, layout->channels), 16), pass), layout->line_data);
    if (bytes > layout->channels * chunk || bytes * (layout->size - 1) > MOST_LINE_BYTES)
        return false;
    call->flags |= CALL_LINES;
    call->spread = (struct line_spread){(1U << 20) / workers + 1, (u16)workers, (u16)layout->size};
    call->chunk = (uint32_t)chunk;
    call->channels = (uint8_t)max_u64(divide_up(bytes, chunk), 1);
    return true;
}

/* Cuts a channel's share evenly into chunks. Returns the number of rounds. */
static uint32_t rounds_plan(uint64_t bytes, uint32_t channels, uint64_t most, uint32_t *chunk)
{
    uint64_t rounds = divide_up(bytes, channels * most);
    uint64_t share = divide_up(bytes, channels * rounds);
    share = round_up(share, share > TILE_UNIT ? TILE_UNIT : CHUNK_UNIT);
    *chunk = (uint32_t)min_u64(max_u64(share, SHORTEST_CHUNK), most);
    return (uint32_t)divide_up(bytes, (uint64_t)channels * *chunk);
}

static bool call_is_large(const struct signature *signature, uint32_t size)
{
    return signature->count * dtype_size(signature->dtype) *
               signature_most_blocks(signature, size) >=
           LARGE_BYTES;
}

/* Between two ranks, splitting spares no link anything, but it spares an allreduce a second read.
 */
static bool bulk_is_split(const struct signature *signature, uint32_t size)
{
    const struct collective_traits *traits = signature_traits(signature);
    if (traits->per_rank[SIDE_INPUT] || traits->per_rank[SIDE_OUTPUT] || size < 2)
        return false;
    return size > 2 || (!collective_is_rooted(traits) && call_is_large(signature, size));
}

static void plan_bulk(struct device_call *call, const struct inbox_layout *layout,
                      const struct signature *signature)
{
    bool all = call->senders == call->receivers;
    uint64_t bytes = call->bytes[SIDE_INPUT], chunks = 2;
    if (bulk_is_split(signature, layout->size)) {
        call->algorithm = ALGORITHM_SPLIT;
        bytes = call->part = round_up(divide_up(bytes, layout->size - !all), 128);
        chunks = 1;
    }
    /* A call with a root leaves half of the slots alone. */
    uint64_t most = layout->chunk;
    if (bytes > chunks * most * layout->channels * BULK_LAG)
        most = min_u64(most, (all ? 1 : 2) * (uint64_t)layout->cached_chunk);
    most *= chunks;
    /* A last pass that only a few warps make takes as long as a full one. */
    if (call->flags & CALL_REDUCES && layout->size > 4 && bytes > most * layout->channels &&
        most > SUM_PASS_BYTES && most % SUM_PASS_BYTES <= SUM_PASS_BYTES / 4)
        most -= most % SUM_PASS_BYTES;
    call->rounds = rounds_plan(bytes, layout->channels, most, &call->chunk);
    call->channels = (uint8_t)min_u64(divide_up(bytes, call->chunk), layout->channels);
    if (call_is_large(signature, layout->size))
        call->offered_rounds =
            rounds_plan(bytes, call->channels, OFFERED_CHUNK, &call->offered_chunk);
}

/* A bit for each member. `ranks` is NULL if members and ranks are the same. */
static uint32_t party_members(enum party party, uint32_t size, const uint32_t *ranks, uint32_t root)
{
    uint32_t members = 0;
    for (uint32_t member = 0; party != PARTY_NONE && member < size; member++)
        members |= (uint32_t)party_includes(party, ranks ? ranks[member] : member, root) << member;
    return members;
}

static void call_begin(struct device_call *call, const struct inbox_layout *layout,
                       const struct signature *signature, const uint32_t *ranks)
{
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t bytes = signature->count * dtype_size(signature->dtype);
    *call = (struct device_call){.bytes = {bytes, bytes}, .kept = NO_RANK};
    memcpy(call->header, signature, sizeof *signature);
    plan_arithmetic(call, signature);
    if (signature->collective == COLLECTIVE_TRANSFER)
        return;
    call->senders = party_members(traits->party[SIDE_INPUT], layout->size, ranks, signature->root);
    call->receivers =
        party_members(traits->party[SIDE_OUTPUT], layout->size, ranks, signature->root);
    call->flags |= (traits->per_rank[SIDE_INPUT] ? CALL_INPUT_PER_RANK : 0) |
                   (traits->per_rank[SIDE_OUTPUT] ? CALL_OUTPUT_PER_RANK : 0) |
                   (traits->counts == COUNTS_PRIVATE ? CALL_PRIVATE_COUNTS : 0);
}

void plan_device_call(struct device_call *call, const struct inbox_layout *layout,
                      const struct signature *signature)
{
    call_begin(call, layout, signature, NULL);
    if (signature->collective == COLLECTIVE_TRANSFER) {
        plan_transfer(call, layout, call->bytes[SIDE_INPUT]);
    } else if (call->flags & CALL_PRIVATE_COUNTS) {
        call->chunk = layout->chunk;
        call->channels = (uint8_t)layout->channels;
    } else if (!plan_lines(call, layout, call->bytes[SIDE_INPUT])) {
        plan_bulk(call, layout, signature);
    }
}

bool plan_offers_own(const struct signature *signature)
{
    return signature->count * dtype_size(signature->dtype) >= LARGE_OWN_BYTES;
}

void plan_own_transfer(struct device_call *call, const struct inbox_layout *layout,
                       const struct signature *signature)
{
    plan_device_call(call, layout, signature);
    call->offered_chunk = plan_offers_own(signature) ? OFFERED_CHUNK : 0;
}

void plan_device_call_across(struct device_call *call, const struct inbox_layout *layout,
                             const struct signature *signature, const uint32_t *local_ranks,
                             const struct call_across *across)
{
    call_begin(call, layout, signature, local_ranks);
    call->algorithm = ALGORITHM_PLAN;
    call->plan = across->plan;
    call->plan_bytes = across->plan_bytes;
    call->arithmetic = across->arithmetic;
    call->chunk = across->chunk_bytes / (uint32_t)dtype_size(signature->dtype);
    call->rounds = (uint32_t)max_u64(divide_up(signature->count, call->chunk), 1) * across->waves;
    call->channels =
        (uint8_t)(call->flags & CALL_PRIVATE_COUNTS ? layout->channels
                                                    : min_u64(call->rounds, layout->channels));
}

bool plan_offers(const struct inbox_layout *layout, const struct signature *signature,
                 bool used[SIDE_COUNT])
{
    bool is_read =
        signature->collective == COLLECTIVE_TRANSFER || signature_traits(signature)->reduces;
    bool is_split =
        signature->collective != COLLECTIVE_TRANSFER && bulk_is_split(signature, layout->size);
    used[SIDE_INPUT] = is_read || is_split;
    used[SIDE_OUTPUT] = !is_read || is_split;
    return call_is_large(signature, layout->size);
}
