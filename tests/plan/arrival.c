/*
 * No rank may finish a collective across nodes before all have started the same one. So each actor
 * notes, by stage of its first round, whose start it has heard of through signals and receives. A
 * send that completes tells it nothing, since it may have been eager.
 *
 * A set of ranks is one word, so of more than 64 ranks a seeded sample stands for all.
 */
#include "tests/plan/order.h"

#define WITNESSES 64

static uint64_t rank_bit(const struct world *world, uint32_t rank)
{
    uint32_t size = world->placement.size;
    uint32_t turned = (uint32_t)((rank + world->scenario->seed) % size);
    uint32_t stride = (uint32_t)max_u64(size / WITNESSES, 1);
    return turned % stride || turned / stride >= WITNESSES ? 0 : (uint64_t)1 << turned / stride;
}

/* A daemon starts only once it has all of its members' requests. */
void arrival_start(struct actor *actor)
{
    for (uint32_t member = 0; member < actor->node->members; member++) {
        uint32_t rank = actor->node->ranks[member].number;
        if (actor->role == ROLE_DAEMON || rank == actor->index)
            actor->heard[0] |= rank_bit(actor->world, rank);
    }
}

static uint64_t heard_by(const struct actor *actor, uint32_t stage)
{
    uint64_t heard = 0;
    for (uint32_t i = 0; i <= stage; i++)
        heard |= actor->heard[i];
    return heard;
}

void arrival_signal(struct actor *actor, const struct work *work)
{
    if (!work->round)
        actor->told[work->step->tag] = heard_by(actor, work->step->stage);
}

void arrival_wait(struct actor *actor, const struct work *work, const struct actor *peer)
{
    if (!work->round)
        actor->heard[work->step->stage + 1] |= peer->told[work->step->tag];
}

void arrival_deliver(const struct event *send, const struct event *receive)
{
    if (!send->round)
        receive->actor->heard[receive->step->due + 1] |= heard_by(send->actor, send->step->stage);
}

void arrival_check_finish(const struct actor *actor)
{
    struct world *world = actor->world;
    uint64_t all = UINT64_MAX >> (WITNESSES - min_u64(world->placement.size, WITNESSES));
    if (actor->plan.crosses_nodes && actor->node->call->collective != COLLECTIVE_TRANSFER &&
        heard_by(actor, actor->plan.layout.stages) != all)
        world_fail(world, VERDICT_EARLY, "%s %u may finish before every rank has started",
                   actor_role_name(actor), actor->index);
}
