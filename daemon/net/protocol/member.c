/*
 * Where sends and receives come from: a member's net queues, and the owner's transfers. A member
 * that has been idle for a while is parked: its queues then tell the rank to ring the doorbell.
 */
#include "daemon/net/protocol/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* So that no rank keeps the thread from the others. */
#define COMMANDS_PER_TURN 32
#define OPS_PER_CHARGE 1024
#define KNOWN_FLAGS (NET_RECEIVE | NET_TRANSFER | NET_MAY_BE_EAGER | NET_IN_SERIES)

_Static_assert(sizeof(struct signature) == sizeof(((struct net_command *)0)->signature),
               "a command holds a signature");

/* The text follows the rank's name. */
void member_fail(struct member_state *member, coll_status status, const char *format, ...)
{
    struct net_fault fault = {
        .kind = NET_FAULT_MEMBER, .rank = member->shown->rank, .err.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.err.text, sizeof(fault.err.text), format, arguments);
    va_end(arguments);
    net_comm_fail(member->net_comm, &fault);
}

void member_release(struct member_state *member)
{
    if (atomic_fetch_sub(&member->holds, 1) == 1)
        net_comm_release(member->net_comm);
}

static bool rank_is_remote(const struct net_comm_options *options, uint32_t rank)
{
    return rank < options->size && options->node_of[rank] != options->self;
}

static struct net_pool *member_pool(const struct member_state *member, uint8_t index)
{
    return index < NET_POOLS
               ? atomic_load_explicit(&member->shown->pools[index], memory_order_acquire)
               : NULL;
}

static const char *command_flaw(const struct member_state *member,
                                const struct net_command *command, const struct net_pool *pool,
                                const struct net_pool *counters)
{
    if (command->flags & ~KNOWN_FLAGS)
        return "has unknown flags";
    if (!rank_is_remote(&member->net_comm->options, command->peer))
        return "names no rank on another node";
    if (command->bytes > NET_MAX_CHUNK_BYTES)
        return "has too large a chunk";
    if (command->bytes &&
        (!pool || !range_fits(command->offset, command->bytes, pool->buffer.bytes)))
        return "has a chunk outside its pools";
    if (command->bytes && (command->flags & NET_MAY_BE_EAGER) &&
        pool->buffer.memory != NET_MEMORY_HOST)
        return "has an eager chunk in GPU memory";
    if (!counters || counters->buffer.memory != NET_MEMORY_HOST ||
        command->counter % sizeof(uint32_t) ||
        !range_fits(command->counter, sizeof(uint32_t), counters->buffer.bytes))
        return "has a counter outside its host pools";
    return NULL;
}

static struct net_chunk command_chunk(const struct net_command *command, uint32_t rank)
{
    bool receives = command->flags & NET_RECEIVE;
    struct net_chunk chunk = {.label = {.seq = command->seq,
                                        .round = command->round,
                                        .tag = command->tag,
                                        .sender = receives ? command->peer : (uint16_t)rank,
                                        .receiver = receives ? (uint16_t)rank : command->peer,
                                        .is_transfer = command->flags & NET_TRANSFER},
                              .bytes = command->bytes,
                              .eager = command->flags & NET_MAY_BE_EAGER};
    memcpy(&chunk.signature, command->signature, sizeof(chunk.signature));
    return chunk;
}

bool member_charge(struct member_state *member, enum net_cost cost, uint64_t bytes,
                   struct error *err)
{
    const struct net_comm_options *options = &member->net_comm->options;
    return !options->listener->charge ||
           !options->listener->charge(options->context, member->index, cost, bytes, err);
}

static bool member_make_room(struct member_state *member)
{
    struct error err = {COLL_ERR_LIMIT, "the limit is reached"};
    if (member->holds <= member->paid_ops)
        return true;
    member->paid_ops += OPS_PER_CHARGE;
    if (member->paid_ops <= NET_QUEUE_KINDS * NET_MAX_PENDING &&
        member_charge(member, NET_COST_PENDING, member->paid_ops * sizeof(struct op), &err))
        return true;
    member_fail(member, err.status, "has too many chunks under way: %s", err.text);
    return false;
}

static void command_run(struct member_state *member, const struct net_command *command)
{
    struct net_pool *pool = member_pool(member, command->pool);
    const struct net_pool *counters = member_pool(member, command->counter_pool);
    const char *flaw = command_flaw(member, command, pool, counters);
    if (flaw) {
        member_fail(member, COLL_ERR_INVALID, "posted a command that %s", flaw);
        return;
    }
    /* The rank has these lines, and a small chunk would wait for each in turn. */
    if (command->bytes && command->flags & NET_RECEIVE)
        prefetch_for_writing(pool->buffer.data + command->offset);
    else if (command->bytes)
        __builtin_prefetch(pool->buffer.data + command->offset);
    if (!member_make_room(member))
        return;
    struct net_chunk chunk = command_chunk(command, member->shown->rank);
    struct op *op = op_new(command->flags & NET_RECEIVE ? OP_RECEIVE : OP_SEND, member, &chunk, 0);
    if (!op) {
        member_fail(member, COLL_ERR_NO_MEMORY, "made colld run out of memory");
        return;
    }
    op->is_in_series = command->flags & NET_IN_SERIES;
    op->pool = chunk.bytes ? pool : NULL;
    op->data = chunk.bytes ? pool->buffer.data + command->offset : NULL;
    op->counter = (_Atomic uint32_t *)(counters->buffer.data + command->counter);
    match_post(op, member->home);
}

static const struct net_command *queue_next(const struct net_queue *queue, uint32_t accepted)
{
    const struct net_command *entry = &queue->commands[accepted % NET_QUEUE_COMMANDS];
    return __atomic_load_n(&entry->number, __ATOMIC_ACQUIRE) == accepted + 1 ? entry : NULL;
}

static unsigned queue_serve(struct member_state *member, struct net_queue *queue,
                            uint32_t *accepted)
{
    unsigned count = 0;
    for (const struct net_command *entry; count < COMMANDS_PER_TURN && !member->net_comm->failed &&
                                          (entry = queue_next(queue, *accepted));
         count++) {
        struct net_command command = *entry;
        atomic_signal_fence(memory_order_seq_cst); /* The compiler must not read the entry again. */
        __atomic_store_n(&queue->accepted, ++*accepted, __ATOMIC_RELEASE);
        command_run(member, &command);
    }
    return count;
}

static bool queue_wants_polling(const struct member_state *member, const struct net_queue *queue)
{
    return __atomic_load_n(&queue->wants_polling, __ATOMIC_RELAXED) && !member->net_comm->failed;
}

/* Returns how many commands there were. */
unsigned member_serve(struct member_state *member)
{
    unsigned count = 0;
    for (int kind = 0; kind < NET_QUEUE_KINDS; kind++) {
        struct net_queue *queue = member->shown->queues[kind];
        if (!queue)
            continue;
        count += queue_serve(member, queue, &member->accepted[kind]);
        member->home->polling += queue_wants_polling(member, queue);
    }
    if (count)
        member->idle_ticks = 0;
    return count;
}

static void member_show_asleep(const struct member_state *member, uint32_t asleep)
{
    for (int kind = 0; kind < NET_QUEUE_KINDS; kind++)
        if (member->shown->queues[kind])
            __atomic_store_n(&member->shown->queues[kind]->asleep, asleep, __ATOMIC_RELAXED);
}

void member_wake(struct member_state *member)
{
    member->idle_ticks = 0;
    if (!member->is_served || !list_empty(&member->in_awake))
        return;
    member->home->parked--;
    list_append(&member->home->awake, &member->in_awake);
    member_show_asleep(member, 0);
}

static bool member_has_commands(const struct member_state *member)
{
    for (int kind = 0; kind < NET_QUEUE_KINDS && !member->net_comm->failed; kind++)
        if (member->shown->queues[kind] &&
            queue_next(member->shown->queues[kind], member->accepted[kind]))
            return true;
    return false;
}

static bool member_wants_polling(const struct member_state *member)
{
    for (int kind = 0; kind < NET_QUEUE_KINDS; kind++)
        if (member->shown->queues[kind] && queue_wants_polling(member, member->shown->queues[kind]))
            return true;
    return false;
}

/* Leaves it awake if it wants polling. Returns false if it turned out to have commands. */
bool member_park(struct member_state *member)
{
    match_announce(member);
    if (member_wants_polling(member))
        return true;
    member_show_asleep(member, 1);
    atomic_thread_fence(memory_order_seq_cst);
    if (member_has_commands(member) || member_wants_polling(member)) {
        member_show_asleep(member, 0);
        return false;
    }
    member->home->parked++;
    list_remove(&member->in_awake);
    return true;
}

static void transfer_arrive(struct message *message)
{
    struct op *op = CONTAINER_OF(message, struct op, message);
    member_wake(op->member);
    match_post(op, op->member->home);
}

static void transfer_post(struct net_comm *net_comm, struct net_transfer *transfer,
                          enum op_kind kind, uint32_t rank, uint32_t other)
{
    const struct net_comm_options *options = &net_comm->options;
    bool valid =
        rank < options->size && !rank_is_remote(options, rank) && rank_is_remote(options, other);
    struct member_state *member = &net_comm->members[valid ? options->member_of[rank] : 0];
    struct op *op = valid ? op_new(kind, member, &transfer->chunk, 0) : NULL;
    if (!op) {
        member_fail(member, valid ? COLL_ERR_NO_MEMORY : COLL_ERR_INVALID, "%s",
                    valid ? "made colld run out of memory" : "has a transfer with the wrong ranks");
        transfer_finish(net_comm->net, transfer, false);
        return;
    }
    op->data = transfer->data;
    op->pool = transfer->pool;
    op->transfer = transfer;
    handoff_post(&member->home->handoff, &op->message, transfer_arrive);
}

void net_send(struct net_comm *net_comm, struct net_transfer *transfer)
{
    const struct net_label *label = &transfer->chunk.label;
    transfer_post(net_comm, transfer, OP_SEND, label->sender, label->receiver);
}

void net_receive(struct net_comm *net_comm, struct net_transfer *transfer)
{
    const struct net_label *label = &transfer->chunk.label;
    transfer_post(net_comm, transfer, OP_RECEIVE, label->receiver, label->sender);
}
