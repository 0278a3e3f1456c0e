/*
 * Gives the ranks their buffers and streams back after a failure. The board shows whether the
 * daemon may still be using buffers, so that a rank need not guess from how long it has been
 * silent.
 */
#include "daemon/device/region.h"
#include "daemon/engine/internal.h"

bool team_begin_use(struct team *team, enum daemon_use use)
{
    if (!team->uses[use]++) {
        atomic_store_explicit(&team->board->header->in_use[use], 1, memory_order_relaxed);
        atomic_thread_fence(memory_order_seq_cst);
    }
    return !board_halted(team->board);
}

void team_end_use(struct team *team, enum daemon_use use)
{
    if (!--team->uses[use])
        atomic_store_explicit(&team->board->header->in_use[use], 0, memory_order_release);
}

static void fill_finished(struct device_user *user, const struct fault *fault)
{
    struct member *member = CONTAINER_OF(user, struct member, release.user);
    member->release.refused |= fault != NULL;
    engine_wake(member->team);
}

static void member_begin_poison(struct member *member, uint32_t gate)
{
    struct release *release = &member->release;
    struct poison_order *shared = board_poison_order(member->team->board, member->index, gate);
    struct poison_order order;
    memcpy(&order, shared, sizeof order);
    atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
    struct region *region = region_find(order.region, member->team->roster->owners[member->index]);
    if (!region) {
        atomic_store(&shared->state, POISON_REFUSED);
        return;
    }
    *release = (struct release){RELEASE_POISONING,
                                {.finished = fill_finished},
                                region,
                                gate,
                                0,
                                region->device == &host_device};
    for (size_t i = 0; !release->refused && i < ARRAY_SIZE(order.ranges); i++) {
        struct extent range = order.ranges[i];
        release->refused =
            !range_fits(range.offset, range.count, region->bytes) ||
            (range.count && !gpu_device_poison(region->device, region->base + range.offset,
                                               range.count, &release->user, &release->fills));
    }
}

static void member_end_poison(struct member *member)
{
    const struct board *board = member->team->board;
    struct release *release = &member->release;
    if (release->refused)
        atomic_store(&board_poison_order(board, member->index, release->gate)->state,
                     POISON_REFUSED);
    else
        board_release_gate(board, member->index, release->gate);
    region_drop(release->region);
    release->region = NULL;
}

/* Earlier work on a stream may use the same memory, so an order waits until its stream arrives. */
static void member_find_poison(struct member *member)
{
    const struct board *board = member->team->board;
    bool any = false;
    for (uint32_t gate = 0, used = board_gates_used(board, member->index); gate < used; gate++) {
        _Atomic uint32_t *state = &board_poison_order(board, member->index, gate)->state;
        uint32_t due = POISON_DUE;
        if (atomic_load(state) != due)
            continue;
        any = true;
        if (atomic_load(&board_gate(board, member->index, gate)->arrived) &&
            atomic_compare_exchange_strong(state, &due, POISON_BY_DAEMON)) {
            member_begin_poison(member, gate);
            return;
        }
    }
    if (!any)
        member->release.stage = RELEASE_DONE;
}

static void member_release(struct member *member)
{
    struct release *release = &member->release;
    if (release->region && !release->fills)
        member_end_poison(member);
    if (member->gone)
        return;
    if (release->stage == RELEASE_HELD && !atomic_load(&member->desk->holds)) {
        board_release_streams(member->team->board, member->index);
        release->stage = RELEASE_POISONING;
    }
    if (release->stage == RELEASE_POISONING && !release->region)
        member_find_poison(member);
    member->team->polling |= release->stage == RELEASE_POISONING;
}

bool team_release_streams(struct team *team)
{
    if (team->uses[USE_GPU])
        return false;
    bool idle = true;
    for (uint32_t index = 0; index < team->member_count; index++) {
        member_release(&team->members[index]);
        idle &= !team->members[index].release.region;
    }
    return idle;
}
