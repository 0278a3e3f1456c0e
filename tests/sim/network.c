/* Rendezvous transfers: neither end completes before both are posted. */
#include "tests/sim/memory.h"

struct label {
    uint32_t sender, tag;
    uint64_t round;
    struct event *send, *receive;
    struct label *next;
};

static struct label *label_find(const struct event *event)
{
    struct world *world = event->actor->world;
    const struct step *step = event->step;
    bool sends = step->kind == STEP_SEND;
    struct actor *receiver = sends ? world->nodes[step->peer].daemon : event->actor;
    struct label key = {.sender = sends ? event->actor->index : step->peer,
                        .tag = step->tag,
                        .round = event->round};
    uint64_t hash = hash_mix(hash_mix(key.round, key.sender), key.tag);
    struct label **bucket = &receiver->labels[hash & receiver->label_mask];
    for (struct label *label = *bucket; label; label = label->next)
        if (label->sender == key.sender && label->tag == key.tag && label->round == key.round)
            return label;
    key.next = *bucket;
    *bucket = world_allocate(world, 1, sizeof key);
    **bucket = key;
    return *bucket;
}

static void deliver(struct event *send, struct event *receive)
{
    struct world *world = send->actor->world;
    if (send->bytes != receive->bytes)
        world_fail(world, VERDICT_UNMATCHED, "%s has %zu bytes, but %s has %zu",
                   event_name(send).text, send->bytes, event_name(receive).text, receive->bytes);
    send->match = receive;
    receive->match = send;
    memory_write(receive, receive->data, receive->bytes, send->term);
    world_schedule(world, send->actor, send);
    world_schedule(world, receive->actor, receive);
    world->outcome->tallies[TALLY_TRANSFERS]++;
}

void network_post(struct event *event, const struct work *work)
{
    bool sends = event->step->kind == STEP_SEND;
    event->data = sends ? work->job.inputs[0] : work->job.outputs[0];
    event->bytes = work->bytes;
    event->next = event->actor->transfers;
    event->actor->transfers = event;
    if (sends)
        event->term = memory_read(event, event->data, event->bytes);

    struct label *label = label_find(event);
    struct event **end = sends ? &label->send : &label->receive;
    if (*end)
        world_fail(event->actor->world, VERDICT_LABEL, "%s and %s have one label",
                   event_name(*end).text, event_name(event).text);
    *end = event;
    if (label->send && label->receive)
        deliver(label->send, label->receive);
}

static bool has_counterpart(const struct event *event)
{
    const struct plan *plan = &event->actor->world->nodes[event->step->peer].daemon->plan;
    unsigned kind = event->step->kind == STEP_SEND ? STEP_RECEIVE : STEP_SEND;
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (step->kind == kind && step->peer == event->actor->index &&
            step->tag == event->step->tag)
            return true;
    return false;
}

void network_check_stalled(const struct actor *actor)
{
    for (const struct event *event = actor->transfers; event; event = event->next)
        if (!event->match && !has_counterpart(event))
            world_fail(actor->world, VERDICT_UNMATCHED, "node %u has nothing to meet %s",
                       event->step->peer, event_name(event).text);
}
