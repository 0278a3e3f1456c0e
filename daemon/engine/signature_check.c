#include "daemon/engine/signature_check.h"

#include "base/text.h"

#define MOST_GROUPS_SHOWN 3

static const struct signature *signature_at(const struct track *track, uint32_t chair)
{
    return &track->chairs[chair].current->request.signature;
}

static void mismatch_begin(const struct track *track, char text[FAULT_TEXT_SIZE])
{
    text[0] = '\0';
    call_describe(track->chairs[0].current, text, FAULT_TEXT_SIZE);
    text_append(text, FAULT_TEXT_SIZE, ": ");
}

static bool mismatch_end(const struct track *track, const char *text)
{
    team_fail_with(track->team, COLL_ERR_MISMATCH, "%s", text);
    return false;
}

static void describe_ranks(const struct track *track, const uint32_t *ranks, uint32_t count,
                           const struct signature *signature, char text[FAULT_TEXT_SIZE])
{
    if (count == 1)
        roster_describe(track->team->roster, ranks[0], text, FAULT_TEXT_SIZE);
    else
        text_append_ranks(text, FAULT_TEXT_SIZE, ranks, count);
    text_append(text, FAULT_TEXT_SIZE, " ");
    signature_describe(signature, text, FAULT_TEXT_SIZE);
}

static bool report_signatures(const struct track *track)
{
    char text[FAULT_TEXT_SIZE];
    bool shown[MAX_LOCAL_RANKS] = {false};
    mismatch_begin(track, text);
    for (uint32_t first = 0, groups = 0; first < track->chair_count; first++) {
        if (shown[first])
            continue;
        text_append(text, sizeof text, "%s", groups ? "; " : "");
        if (groups++ == MOST_GROUPS_SHOWN) {
            text_append(text, sizeof text, "others differ again");
            break;
        }
        uint32_t ranks[MAX_LOCAL_RANKS] = {track->chairs[first].member->rank}, count = 1;
        for (uint32_t i = first + 1; i < track->chair_count; i++) {
            if (signature_equal(signature_at(track, first), signature_at(track, i))) {
                shown[i] = true;
                ranks[count++] = track->chairs[i].member->rank;
            }
        }
        describe_ranks(track, ranks, count, signature_at(track, first), text);
    }
    return mismatch_end(track, text);
}

uint64_t chair_count_with(const struct track *track, uint32_t chair, enum side side, uint32_t other)
{
    const struct signature *signature = signature_at(track, chair);
    const struct collective_traits *traits = signature_traits(signature);
    const struct shape *shape = &track->chairs[chair].current->shapes[side];
    if (!shape->blocks || !party_includes(traits->party[!side], other, signature->root))
        return 0;
    return shape_count(shape, collective_block(traits, side, other));
}

bool chair_expects(const struct track *track, uint32_t chair, uint32_t sender, uint64_t count)
{
    unsigned long long expected = chair_count_with(track, chair, SIDE_OUTPUT, sender);
    if (expected == count)
        return true;
    char text[FAULT_TEXT_SIZE];
    mismatch_begin(track, text);
    roster_describe(track->team->roster, track_team_rank(track, sender), text, sizeof text);
    text_append(text, sizeof text, " sends %llu %s to ", (unsigned long long)count,
                dtype_name(signature_at(track, chair)->dtype));
    roster_describe(track->team->roster, track->chairs[chair].member->rank, text, sizeof text);
    text_append(text, sizeof text, ", which expects %llu", expected);
    return mismatch_end(track, text);
}

/*
 * A step is measured by one member's block and touches the others', so here the counts themselves
 * must match: a digest could be forged.
 */
static bool counts_match(const struct track *track)
{
    for (uint32_t receiver = 0; receiver < track->chair_count; receiver++)
        for (uint32_t sender = 0; sender < track->chair_count; sender++)
            if (!chair_expects(
                    track, receiver, track_rank(track, sender),
                    chair_count_with(track, sender, SIDE_INPUT, track_rank(track, receiver))))
                return false;
    const struct collective_traits *traits = signature_traits(signature_at(track, 0));
    enum side side = traits->per_rank[SIDE_INPUT] ? SIDE_INPUT : SIDE_OUTPUT;
    for (uint32_t i = 1; traits->counts == COUNTS_PUBLIC && i < track->chair_count; i++)
        for (uint32_t rank = 0; rank < track->placement->size; rank++)
            if (chair_count_with(track, i, side, rank) != chair_count_with(track, 0, side, rank))
                return report_signatures(track);
    return true;
}

static uint64_t chair_balance(const struct track *track, uint32_t chair)
{
    uint64_t balance = 0, own = track_rank(track, chair);
    for (uint64_t other = 0; other < track->placement->size; other++) {
        balance += hash_mix(hash_mix(0, own << 32 | other),
                            chair_count_with(track, chair, SIDE_INPUT, (uint32_t)other));
        balance -= hash_mix(hash_mix(0, other << 32 | own),
                            chair_count_with(track, chair, SIDE_OUTPUT, (uint32_t)other));
    }
    return balance;
}

bool agreement_begin(struct agreement *agreement, const struct track *track)
{
    const struct signature *signature = signature_at(track, 0);
    for (uint32_t i = 1; i < track->chair_count; i++)
        if (!signature_equal(signature, signature_at(track, i)))
            return report_signatures(track);
    enum counts counts = signature_traits(signature)->counts;
    if (counts != COUNTS_UNIFORM && !counts_match(track))
        return false;
    *agreement = (struct agreement){.first = {*signature, track->chairs[0].member->rank, true}};
    for (uint32_t i = 0; i < track->chair_count; i++) {
        agreement->longest =
            max_u64(agreement->longest, shapes_longest(track->chairs[i].current->shapes));
        if (counts == COUNTS_PRIVATE)
            agreement->balance += chair_balance(track, i);
    }
    return true;
}

void agreement_merge(struct agreement *merged, const struct agreement *left,
                     const struct agreement *right)
{
    struct agreement result = *left;
    if (!left->other.present)
        result.other = signature_equal(&left->first.signature, &right->first.signature)
                           ? right->other
                           : right->first;
    result.longest = max_u64(left->longest, right->longest);
    result.balance += right->balance;
    *merged = result;
}

bool agreement_conclude(const struct agreement *agreement, const struct track *track)
{
    if (!agreement->other.present)
        return true;
    char text[FAULT_TEXT_SIZE];
    mismatch_begin(track, text);
    const struct claim *claims[] = {&agreement->first, &agreement->other};
    for (size_t i = 0; i < ARRAY_SIZE(claims); i++) {
        uint32_t rank = (uint32_t)min_u64(claims[i]->rank, track->team->board->size - 1);
        text_append(text, sizeof text, "%s", i ? "; " : "");
        describe_ranks(track, &rank, 1, &claims[i]->signature, text);
    }
    return mismatch_end(track, text);
}
