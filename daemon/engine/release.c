#include "daemon/engine/release.h"

#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/device/region.h"
#include "daemon/engine/state/thread.h"

static void fill_finished(struct device_user *user, const struct error *err)
{
    struct member *member = CONTAINER_OF(user, struct member, release.user);
    member->release.refused |= err != NULL;
    engine_thread_wake(member->comm);
}

static void member_begin_poison(struct member *member, uint32_t sync_point)
{
    struct stream_release *release = &member->release;
    struct poison_request *shared =
        shm_poison_request(member->comm->shm, member->index, sync_point);
    struct poison_request request;
    memcpy(&request, shared, sizeof request);
    atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
    struct region *region =
        region_find_mapped(request.region, member->comm->rank_map->owners[member->index]);
    if (!region) {
        atomic_store(&shared->state, POISON_REFUSED);
        return;
    }
    *release = (struct stream_release){RELEASE_POISONING,
                                       {.finished = fill_finished},
                                       region,
                                       sync_point,
                                       0,
                                       region->device == &host_device};
    for (size_t i = 0; !release->refused && i < ARRAY_SIZE(request.ranges); i++) {
        struct extent range = request.ranges[i];
        release->refused =
            !range_fits(range.offset, range.count, region->bytes) ||
            (range.count && !gpu_device_poison(region->device, region->base + range.offset,
                                               range.count, &release->user, &release->fills));
    }
}

static void member_end_poison(struct member *member)
{
    const struct shm *shm = member->comm->shm;
    struct stream_release *release = &member->release;
    if (release->refused)
        atomic_store(&shm_poison_request(shm, member->index, release->sync_point)->state,
                     POISON_REFUSED);
    else
        shm_release_sync_point(shm, member->index, release->sync_point);
    region_drop(release->region);
    release->region = NULL;
}

/* Earlier work on a stream may use the same memory, so a request waits for its stream to arrive. */
static void member_find_poison(struct member *member)
{
    const struct shm *shm = member->comm->shm;
    bool any = false;
    for (uint32_t sync_point = 0, used = shm_sync_points_used(shm, member->index);
         sync_point < used; sync_point++) {
        _Atomic uint32_t *state = &shm_poison_request(shm, member->index, sync_point)->state;
        uint32_t due = POISON_DUE;
        if (atomic_load(state) != due)
            continue;
        any = true;
        if (atomic_load(&shm_sync_point(shm, member->index, sync_point)->arrived) &&
            atomic_compare_exchange_strong(state, &due, POISON_BY_DAEMON)) {
            member_begin_poison(member, sync_point);
            return;
        }
    }
    if (!any)
        member->release.stage = RELEASE_DONE;
}

static void member_release(struct member *member)
{
    struct stream_release *release = &member->release;
    if (release->region && !release->fills)
        member_end_poison(member);
    if (member->gone)
        return;
    if (release->stage == RELEASE_HELD && !atomic_load(&member->rank_block->holds)) {
        shm_release_streams(member->comm->shm, member->index);
        release->stage = RELEASE_POISONING;
    }
    if (release->stage == RELEASE_POISONING && !release->region)
        member_find_poison(member);
    member->comm->schedule.polling |= release->stage == RELEASE_POISONING;
}

bool engine_comm_release_streams(struct engine_comm *comm)
{
    if (comm->uses[USE_GPU])
        return false;
    bool idle = true;
    for (uint32_t index = 0; index < comm->member_count; index++) {
        member_release(&comm->members[index]);
        idle &= !comm->members[index].release.region;
    }
    return idle;
}
