#include "daemon/ras/inspection.h"

#include "base/process.h"
#include "daemon/cluster/advertise.h"
#include "daemon/core/json.h"
#include "daemon/ras/activity.h"

#define MOST_PENDING 64
/* Samples are this far apart on average, at random, so that they keep in step with no job. */
#define SAMPLE_MS 3

static uv_timer_t sampler;

void inspections_init(void)
{
    uv_timer_init(&service.loop, &sampler);
    uv_unref((uv_handle_t *)&sampler);
}

static void communicator_sample(struct communicator *communicator)
{
    const struct shm *shm = &communicator->rank_map.shm;
    for (uint32_t member = 0; member < shm->members; member++) {
        struct membership *membership = communicator->memberships[member];
        if (!membership)
            continue;
        membership->notes.samples++;
        membership->notes.samples_in_call +=
            shm_seq_under_way(shm, member, COLLECTIVE_OP_QUEUE) != 0;
    }
}

static void on_sample(uv_timer_t *timer)
{
    uint64_t now = clock_now();
    bool wanted = false;
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        if (now < communicator->notes.sample_until) {
            communicator_sample(communicator);
            wanted = true;
        }
    }
    if (wanted)
        uv_timer_start(timer, on_sample, 1 + arc4random_uniform(2 * SAMPLE_MS - 1), 0);
}

static json_t *describe_pending(const struct membership *membership, uint32_t op_queue,
                                uint64_t seq)
{
    const struct member_notes *notes = &membership->notes;
    struct call_record record;
    bool known = shm_find_call(&membership->communicator->rank_map.shm, membership->member,
                               op_queue, seq, &record);
    if (!known)
        record = (struct call_record){.seq = seq, .op_queue = op_queue, .lane = LANE_COUNT};
    json_t *call = snapshot_describe_call(
        &record, record_global_peer(&record, &membership->communicator->rank_map));
    if (!known && op_queue == COLLECTIVE_OP_QUEUE)
        json_object_set_new(call, "collective", json_string("collective"));
    json_object_set_new(call, "turn", json_integer(json_count(seq)));
    if (notes->op_queue == op_queue && notes->seq == seq)
        json_object_set_new(call, "waited_ms",
                            json_integer(json_count((clock_now() - notes->since) / MILLISECOND)));
    return call;
}

static json_t *describe_all_pending(const struct membership *membership)
{
    const struct shm *shm = &membership->communicator->rank_map.shm;
    json_t *all = json_array();
    for (uint32_t op_queue = 0;
         op_queue < op_queue_count(shm->size) && json_array_size(all) < MOST_PENDING; op_queue++) {
        uint64_t seq = shm_seq_awaited(shm, membership->member, op_queue);
        if (seq)
            json_array_append_new(all, describe_pending(membership, op_queue, seq));
    }
    return all;
}

static const char *session_joining(const struct session *session)
{
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (!membership->joined)
            return membership_title(membership);
    return NULL;
}

static json_t *describe_member(const struct membership *membership)
{
    const struct shm *shm = &membership->communicator->rank_map.shm;
    uint64_t seq = shm_seq_started(shm, membership->member, COLLECTIVE_OP_QUEUE);
    struct call_sums sums = member_collective_totals(shm, membership->member);
    return json_pack("{s:s?, s:I, s:o, s:I, s:o, s:I, s:I, s:I}", "process",
                     process_state((uint32_t)membership->session->pid), "client",
                     json_count(membership->session->id), "joining",
                     json_text(session_joining(membership->session)), "turn", json_count(seq),
                     "pending", describe_all_pending(membership), "samples",
                     json_count(membership->notes.samples), "samples_in_call",
                     json_count(membership->notes.samples_in_call), "bytes",
                     json_count(sums.bytes));
}

/* One that has not reattached yet. */
static json_t *describe_awaited(const struct rank_map *rank_map, uint32_t member)
{
    return json_pack("{s:s?, s:I}", "process", process_state(rank_map->pids[member]), "turn",
                     json_count(shm_seq_started(&rank_map->shm, member, COLLECTIVE_OP_QUEUE)));
}

static void communicator_watch(struct communicator *communicator, uint64_t watch_ms)
{
    uint64_t until = clock_now() + min_u64(watch_ms, MAX_WATCH_SECONDS * 1000) * MILLISECOND;
    communicator->notes.sample_until = max_u64(communicator->notes.sample_until, until);
    if (watch_ms && !uv_is_active((uv_handle_t *)&sampler))
        on_sample(&sampler);
}

json_t *inspection_run(struct communicator *communicator, uint64_t watch_ms, bool asked_here)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    CLEANUP(free_pointer) struct snapshot *snapshot = snapshot_take(communicator, 1);
    json_t *described = snapshot ? snapshot_describe(snapshot, 1) : NULL;
    for (uint32_t member = 0; described && member < snapshot->members; member++)
        if (!communicator_lacks(communicator, member))
            json_object_update_new(json_array_get(json_object_get(described, "ranks"), member),
                                   communicator->memberships[member]
                                       ? describe_member(communicator->memberships[member])
                                       : describe_awaited(rank_map, member));
    char address[HOST_PORT_TEXT_SIZE];
    if (rank_map->placement.node_count > 1)
        json_object_set_new(described, "address", json_text(advertised_address(address)));
    if (rank_map->global_ranks && (asked_here || !rank_map->self))
        json_object_set_new(described, "global_ranks",
                            json_ranks(rank_map->global_ranks, rank_map->placement.size));
    communicator_watch(communicator, watch_ms);
    return described;
}
