#include "daemon/engine/operation/link_share.h"

/* How long a weight counts on the links after its engine comm last had a long call there. */
#define WEIGHT_LINGERS (100 * MILLISECOND)
/* For this long after a short call on the links, other engine comms keep the queues there short. */
#define COURTESY_LINGERS (2 * MILLISECOND)
#define COURTEOUS_ROUNDS 1

void link_share_adjust(struct engine_operation *operation)
{
    struct executor *executor = &operation->executor;
    const struct rank_map *rank_map = operation->queue->comm->rank_map;
    struct link_rivals *rivals = &rank_map->account->engine.links;
    uint64_t weight = rank_map->weight, now = clock_now();
    if (executor->rounds == 1) {
        rivals->short_comm = rank_map->id;
        rivals->short_seen = now;
        return;
    }
    if (weight >= rivals->heaviest || now - rivals->seen > WEIGHT_LINGERS) {
        rivals->heaviest = weight;
        rivals->seen = now;
    }
    bool courteous =
        rivals->short_comm != rank_map->id && now - rivals->short_seen < COURTESY_LINGERS;
    uint64_t part = (courteous ? COURTEOUS_ROUNDS : executor->depth) * weight;
    executor->most_in_flight = (uint32_t)max_u64(
        (executor->oldest * part % rivals->heaviest + part) / rivals->heaviest, 1);
}
