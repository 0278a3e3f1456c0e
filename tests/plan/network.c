/* Rendezvous transfers: neither end completes before both are posted. */
#include "tests/plan/memory.h"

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

static size_t event_blocks(const struct event *event)
{
    return max_u64(event->step->bundle, 1);
}

static void send_read(struct event *send)
{
    size_t bytes = send->bytes / event_blocks(send);
    send->terms = world_allocate(send->actor->world, event_blocks(send), sizeof *send->terms);
    for (size_t block = 0; block < event_blocks(send); block++)
        send->terms[block] = memory_read(send, (const char *)send->data + block * bytes, bytes);
}

static void deliver(struct event *send, struct event *receive)
{
    struct world *world = send->actor->world;
    if (send->bytes != receive->bytes)
        world_fail(world, VERDICT_UNMATCHED, "%s has %zu bytes, but %s has %zu",
                   event_name(send).text, send->bytes, event_name(receive).text, receive->bytes);
    send->match = receive;
    receive->match = send;
    if (send->step->bundle != receive->step->bundle)
        world_fail(world, VERDICT_UNMATCHED, "%s and %s differ in their blocks",
                   event_name(send).text, event_name(receive).text);
    size_t bytes = send->bytes / event_blocks(send);
    for (size_t block = 0; block < event_blocks(send); block++)
        memory_write(receive, (const char *)receive->data + block * bytes, bytes,
                     send->terms[block]);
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
