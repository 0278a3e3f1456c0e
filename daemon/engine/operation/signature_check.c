#include "daemon/engine/operation/signature_check.h"

#include "base/text.h"
#include "daemon/engine/state/engine_call.h"
#include "daemon/engine/state/failure.h"

#define MOST_GROUPS_SHOWN 3

static const struct signature *signature_at(const struct engine_queue *queue, uint32_t index)
{
    return &queue->member_queues[index].current->request.signature;
}

static void mismatch_begin(const struct engine_queue *queue, char text[ERROR_TEXT_SIZE])
{
    text[0] = '\0';
    engine_call_describe(queue->member_queues[0].current, text, ERROR_TEXT_SIZE);
    text_append(text, ERROR_TEXT_SIZE, ": ");
}

static bool mismatch_end(const struct engine_queue *queue, const char *text)
{
    engine_comm_fail_with(queue->comm, COLL_ERR_MISMATCH, "%s", text);
    return false;
}

static void describe_ranks(const struct engine_queue *queue, const uint32_t *ranks, uint32_t count,
                           const struct signature *signature, char text[ERROR_TEXT_SIZE])
{
    if (count == 1)
        rank_map_describe(queue->comm->rank_map, ranks[0], text, ERROR_TEXT_SIZE);
    else
        text_append_global_ranks(text, ERROR_TEXT_SIZE, queue->comm->rank_map->global_ranks, ranks,
                                 count);
    text_append(text, ERROR_TEXT_SIZE, " ");
    signature_describe(signature, text, ERROR_TEXT_SIZE);
}

static bool report_signatures(const struct engine_queue *queue)
{
    char text[ERROR_TEXT_SIZE];
    bool shown[MAX_LOCAL_RANKS] = {false};
    mismatch_begin(queue, text);
    for (uint32_t first = 0, groups = 0; first < queue->member_queue_count; first++) {
        if (shown[first])
            continue;
        text_append(text, sizeof text, "%s", groups ? "; " : "");
        if (groups++ == MOST_GROUPS_SHOWN) {
            text_append(text, sizeof text, "others differ again");
            break;
        }
        uint32_t ranks[MAX_LOCAL_RANKS] = {queue->member_queues[first].member->rank}, count = 1;
        for (uint32_t i = first + 1; i < queue->member_queue_count; i++) {
            if (signature_equal(signature_at(queue, first), signature_at(queue, i))) {
                shown[i] = true;
                ranks[count++] = queue->member_queues[i].member->rank;
            }
        }
        describe_ranks(queue, ranks, count, signature_at(queue, first), text);
    }
    return mismatch_end(queue, text);
}

uint64_t member_queue_count_with(const struct engine_queue *queue, uint32_t index, enum side side,
                                 uint32_t other)
{
    const struct signature *signature = signature_at(queue, index);
    const struct collective_traits *traits = signature_traits(signature);
    const struct shape *shape = &queue->member_queues[index].current->shapes[side];
    if (!shape->blocks || !party_includes(traits->party[!side], other, signature->root))
        return 0;
    return shape_count(shape, collective_block(traits, side, other));
}

bool member_queue_expects(const struct engine_queue *queue, uint32_t index, uint32_t sender,
                          uint64_t count)
{
    unsigned long long expected = member_queue_count_with(queue, index, SIDE_OUTPUT, sender);
    if (expected == count)
        return true;
    char text[ERROR_TEXT_SIZE];
    mismatch_begin(queue, text);
    rank_map_describe(queue->comm->rank_map, engine_queue_comm_rank(queue, sender), text,
                      sizeof text);
    text_append(text, sizeof text, " sends %llu %s to ", (unsigned long long)count,
                dtype_name(signature_at(queue, index)->dtype));
    rank_map_describe(queue->comm->rank_map, queue->member_queues[index].member->rank, text,
                      sizeof text);
    text_append(text, sizeof text, ", which expects %llu", expected);
    return mismatch_end(queue, text);
}

/*
 * A step takes its length from one member's block and touches the others' too. So within a node the
 * counts themselves must match, since a rank could forge a digest.
 */
static bool counts_match(const struct engine_queue *queue)
{
    for (uint32_t receiver = 0; receiver < queue->member_queue_count; receiver++)
        for (uint32_t sender = 0; sender < queue->member_queue_count; sender++)
            if (!member_queue_expects(queue, receiver, engine_queue_rank(queue, sender),
                                      member_queue_count_with(queue, sender, SIDE_INPUT,
                                                              engine_queue_rank(queue, receiver))))
                return false;
    const struct collective_traits *traits = signature_traits(signature_at(queue, 0));
    enum side side = traits->per_rank[SIDE_INPUT] ? SIDE_INPUT : SIDE_OUTPUT;
    for (uint32_t i = 1; traits->counts == COUNTS_PUBLIC && i < queue->member_queue_count; i++)
        for (uint32_t rank = 0; rank < queue->placement->size; rank++)
            if (member_queue_count_with(queue, i, side, rank) !=
                member_queue_count_with(queue, 0, side, rank))
                return report_signatures(queue);
    return true;
}

static uint64_t member_queue_balance(const struct engine_queue *queue, uint32_t index)
{
    uint64_t balance = 0, own = engine_queue_rank(queue, index);
    for (uint64_t other = 0; other < queue->placement->size; other++) {
        balance += hash_mix(hash_mix(0, own << 32 | other),
                            member_queue_count_with(queue, index, SIDE_INPUT, (uint32_t)other));
        balance -= hash_mix(hash_mix(0, other << 32 | own),
                            member_queue_count_with(queue, index, SIDE_OUTPUT, (uint32_t)other));
    }
    return balance;
}

bool signature_check_begin(struct signature_summary *summary, const struct engine_queue *queue)
{
    const struct signature *signature = signature_at(queue, 0);
    for (uint32_t i = 1; i < queue->member_queue_count; i++)
        if (!signature_equal(signature, signature_at(queue, i)))
            return report_signatures(queue);
    enum counts counts = signature_traits(signature)->counts;
    if (counts != COUNTS_UNIFORM && !counts_match(queue))
        return false;
    *summary = (struct signature_summary){
        .first = {*signature, queue->member_queues[0].member->rank, true}};
    for (uint32_t i = 0; i < queue->member_queue_count; i++) {
        summary->longest =
            max_u64(summary->longest, shapes_longest(queue->member_queues[i].current->shapes));
        if (counts == COUNTS_PRIVATE)
            summary->balance += member_queue_balance(queue, i);
    }
    return true;
}

void signature_check_merge(struct signature_summary *merged, const struct signature_summary *left,
                           const struct signature_summary *right)
{
    struct signature_summary result = *left;
    if (!left->other.present)
        result.other = signature_equal(&left->first.signature, &right->first.signature)
                           ? right->other
                           : right->first;
    result.longest = max_u64(left->longest, right->longest);
    result.balance += right->balance;
    *merged = result;
}

bool signature_check_conclude(const struct signature_summary *summary,
                              const struct engine_queue *queue)
{
    if (!summary->other.present)
        return true;
    char text[ERROR_TEXT_SIZE];
    mismatch_begin(queue, text);
    const struct rank_signature *signatures[] = {&summary->first, &summary->other};
    for (size_t i = 0; i < ARRAY_SIZE(signatures); i++) {
        uint32_t rank = (uint32_t)min_u64(signatures[i]->rank, queue->comm->shm->size - 1);
        text_append(text, sizeof text, "%s", i ? "; " : "");
        describe_ranks(queue, &rank, 1, &signatures[i]->signature, text);
    }
    return mismatch_end(queue, text);
}
