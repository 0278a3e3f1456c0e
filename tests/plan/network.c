/* Rendezvous transfers: neither end completes before both are posted. */
#include "tests/plan/memory.h"

struct label {
    uint32_t sender, receiver, tag;
    uint64_t round;
    struct event *send, *receive;
    struct label *next;
};

static uint32_t event_rank(const struct event *event)
{
    return event->actor->node->ranks[event->step->member].number;
}

static struct label *label_find(const struct event *event)
{
    struct world *world = event->actor->world;
    const struct step *step = event->step;
    bool sends = step->kind == STEP_SEND;
    struct label key = {.sender = sends ? event_rank(event) : step->peer,
                        .receiver = sends ? step->peer : event_rank(event),
                        .tag = step->tag,
                        .round = event->round};
    struct actor *receiver = world_actor_of(world, key.receiver);
    uint64_t hash = hash_mix(hash_mix(key.round, key.sender * MAX_RANKS + key.receiver), key.tag);
    struct label **bucket = &receiver->labels[hash & receiver->label_mask];
    for (struct label *label = *bucket; label; label = label->next)
        if (label->sender == key.sender && label->receiver == key.receiver &&
            label->tag == key.tag && label->round == key.round)
            return label;
    key.next = *bucket;
    *bucket = world_allocate(world, 1, sizeof key);
    **bucket = key;
    return *bucket;
}

static size_t event_blocks(const struct event *event)
{
    return event->bytes ? step_blocks(event->step) : 0;
}

static void send_read(struct event *send)
{
    size_t bytes = send->bytes / step_blocks(send->step);
    send->terms = world_allocate(send->actor->world, event_blocks(send), sizeof *send->terms);
    for (size_t block = 0; block < event_blocks(send); block++)
        send->terms[block] = memory_read(send, (const char *)send->data + block * bytes, bytes);
}

static void deliver(struct event *send, struct event *receive)
{
    struct world *world = send->actor->world;
    send->match = receive;
    receive->match = send;
    if (send->actor->node->call != receive->actor->node->call) {
        world->mismatch_seen |= !send->round;
        return;
    }
    if (send->bytes != receive->bytes)
        world_fail(world, VERDICT_UNMATCHED, "%s has %zu bytes, but %s has %zu",
                   event_name(send).text, send->bytes, event_name(receive).text, receive->bytes);
    if (event_blocks(send) != event_blocks(receive))
        world_fail(world, VERDICT_UNMATCHED, "%s and %s differ in their blocks",
                   event_name(send).text, event_name(receive).text);
    size_t bytes = send->bytes / step_blocks(send->step);
    for (size_t block = 0; block < event_blocks(send); block++)
        memory_write(receive, (const char *)receive->data + block * bytes, bytes,
                     send->terms[block]);
    arrival_deliver(send, receive);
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
        send_read(event);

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
    const struct plan *plan = &world_actor_of(event->actor->world, event->step->peer)->plan;
    unsigned kind = event->step->kind == STEP_SEND ? STEP_RECEIVE : STEP_SEND;
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (step->kind == kind && step->peer == event_rank(event) &&
            step->member == event->actor->world->placement.member_of[event->step->peer] &&
            step->wave == event->step->wave && step->tag == event->step->tag)
            return true;
    return false;
}

void network_check_stalled(const struct actor *actor)
{
    for (const struct event *event = actor->transfers; event; event = event->next)
        if (!event->match && !actor->world->scenario->dissent && !has_counterpart(event))
            world_fail(actor->world, VERDICT_UNMATCHED, "rank %u has nothing to meet %s",
                       event->step->peer, event_name(event).text);
}
