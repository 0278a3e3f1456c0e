/* An engine comm's life: the control loop's orders, failure, and what the control loop is told. */
#include "base/text.h"
#include "daemon/engine/internal.h"

#include <stdarg.h>
#include <stdio.h>

#define ENGINE_COMM_OF(message, name) CONTAINER_OF(message, struct engine_comm, name)

/* --- On the control loop --- */

static void tell_opened(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, opened);
    engine_comm->listener->opened(engine_comm->context);
}

static void tell_failed(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, has_failed);
    if (!engine_comm->failure_posted) {
        engine_comm->failure_posted = true;
        engine_comm->listener->failed(engine_comm->context, &engine_comm->err,
                                      !engine_comm->failure_is_local);
    }
}

static void tell_stalled(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, has_stalled);
    engine_comm->listener->stalled(engine_comm->context, engine_comm->stall.member,
                                   engine_comm->stall.op_queue, engine_comm->stall.timeout_ms);
}

static void tell_departed(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, departed);
    member->engine_comm->listener->departed(member->engine_comm->context, member->leave_event);
}

static void tell_closed(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, closed);
    for (uint32_t rank = 0; engine_comm->leave_events && rank < engine_comm->shm->size; rank++)
        free(engine_comm->leave_events[rank]);
    free(engine_comm->leave_events);
    engine_comm->listener->closed(engine_comm->context);
    free(engine_comm);
}

/* --- On the engine --- */

void engine_comm_fail(struct engine_comm *engine_comm, const struct error *err)
{
    if (engine_comm->failed)
        return;
    engine_comm->failed = true;
    engine_comm->err = *err;
    struct shm_header *header = engine_comm->shm->header;
    atomic_store(&header->halted, 1);
    memcpy(header->text, err->text, strlen(err->text) + 1);
    atomic_store(&header->status, err->status);
    shm_wake(engine_comm->shm, EVERY_MEMBER);
    net_comm_close(engine_comm->net_comm);
    engine_comm->net_comm = NULL;
    engine_wake(engine_comm);
    engine_tell_control(&engine_comm->has_failed, tell_failed);
}

void engine_comm_fail_with(struct engine_comm *engine_comm, coll_status status, const char *format,
                           ...)
{
    struct error err = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err.text, sizeof err.text, format, arguments);
    va_end(arguments);
    engine_comm_fail(engine_comm, &err);
}

void engine_comm_stall(struct engine_comm *engine_comm, const struct engine_call *call)
{
    if (engine_comm->stalled)
        return;
    engine_comm->stalled = true;
    engine_comm->stall.member = call->member->index;
    engine_comm->stall.op_queue = call->request.op_queue;
    engine_comm->stall.timeout_ms = call->request.timeout_ms;
    engine_tell_control(&engine_comm->has_stalled, tell_stalled);
}

static enum progress engine_comm_wind_down(struct engine_comm *engine_comm)
{
    list_for_each(struct engine_queue, op_queue, &engine_comm->op_queues, in_engine_comm)
        if (op_queue_is_quiet(op_queue))
            op_queue_free(op_queue);
    if ((engine_comm->failed && !engine_comm_release_streams(engine_comm)) ||
        !list_empty(&engine_comm->op_queues))
        return PROGRESS_NONE;
    for (uint32_t member = 0; member < engine_comm->member_count; member++)
        member_clear(&engine_comm->members[member]);
    if (!engine_comm->closing)
        return PROGRESS_NONE;
    engine_unwatch(engine_comm);
    engine_tell_control(&engine_comm->closed, tell_closed);
    return PROGRESS_CLOSED;
}

enum progress engine_comm_progress(struct engine_comm *engine_comm)
{
    engine_comm->polling = engine_comm->arriving = false;
    if (engine_comm->failed || engine_comm->closing)
        return engine_comm_wind_down(engine_comm);
    bool moved = false;
    for (uint32_t member = 0; member < engine_comm->member_count; member++)
        moved |= member_progress(&engine_comm->members[member]);
    list_for_each(struct engine_queue, op_queue, &engine_comm->active_op_queues, in_active)
        moved |= !engine_comm->failed && !engine_comm->arriving && op_queue_progress(op_queue);
    /* The first op queue may have used up the allowance, so another comes first next time. */
    if (engine_comm->allowance <= 0 && !list_empty(&engine_comm->active_op_queues)) {
        struct list *first = engine_comm->active_op_queues.next;
        list_remove(first);
        list_append(&engine_comm->active_op_queues, first);
    }
    if (engine_comm->dead)
        engine_comm_check_dead(engine_comm);
    return moved || engine_comm->failed ? PROGRESS_SOME : PROGRESS_NONE;
}

static void link_lost(void *context, uint32_t node, const char *why)
{
    struct engine_comm *engine_comm = context;
    const struct rank_map *rank_map = engine_comm->rank_map;
    char ranks[128] = "";
    text_append_ranks(ranks, sizeof ranks, placement_ranks(&rank_map->placement, node),
                      placement_members(&rank_map->placement, node));
    engine_comm_fail_with(engine_comm, COLL_ERR_PEER_LOST,
                          "\"%s\": lost the link to node %s, with %s: %s", rank_map->name,
                          rank_map->nodes[node].name, ranks, why);
}

/* If a node's card was the trouble, names both nodes: the net cannot, and all nodes hear this. */
static const struct error *misfit_name(const struct rank_map *rank_map, struct error *err)
{
    char other[2 * SHOWN_NAME_SIZE], self[2 * SHOWN_NAME_SIZE];
    snprintf(self, sizeof self, "node %s", rank_map->nodes[rank_map->self].name);
    for (uint32_t node = 0; node < rank_map->placement.node_count; node++) {
        snprintf(other, sizeof other, "node %s", rank_map->nodes[node].name);
        if (node != rank_map->self &&
            net_address_check(engine_net(), &rank_map->net_addresses[node], other, self, err))
            break;
    }
    return err;
}

/* The pairs of a rank on one node and a rank elsewhere. All nodes must count alike. */
static uint64_t most_pairs(const struct placement *placement)
{
    uint64_t most = 0;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        uint64_t members = placement_members(placement, node);
        most = max_u64(most, members * (placement->size - members));
    }
    return most;
}

static bool engine_comm_link(struct engine_comm *engine_comm, struct error *err)
{
    const struct rank_map *rank_map = engine_comm->rank_map;
    if (net_comm_open(engine_net(), rank_map->id, rank_map->net_addresses,
                      rank_map->placement.node_count, rank_map->self, link_lost, engine_comm,
                      &engine_comm->net_comm, err))
        return false;
    engine_comm->incast_eager_bytes =
        net_comm_expect_incast(engine_comm->net_comm, most_pairs(&rank_map->placement));
    return true;
}

static void run_open(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, open);
    const struct rank_map *rank_map = engine_comm->rank_map;
    struct error err;
    if (!engine_watch(engine_comm))
        engine_comm_fail_with(engine_comm, COLL_ERR_NO_MEMORY,
                              "colld cannot watch another communicator");
    else if (rank_map->placement.node_count > 1 && !engine_comm_link(engine_comm, &err))
        engine_comm_fail(engine_comm, misfit_name(rank_map, &err));
    else
        engine_tell_control(&engine_comm->opened, tell_opened);
}

static void run_submit(struct message *message)
{
    struct engine_call *call = CONTAINER_OF(message, struct engine_call, message);
    engine_wake(call->member->engine_comm);
    member_intake(call->member, call);
}

static void run_leave(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, leave);
    engine_wake(member->engine_comm);
    member_depart(member);
    engine_tell_control(&member->departed, tell_departed);
}

static void run_fail(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, fail);
    engine_comm_fail(engine_comm, &engine_comm->posted_error);
}

static void run_close(struct message *message)
{
    struct engine_comm *engine_comm = ENGINE_COMM_OF(message, close);
    engine_comm->closing = true;
    net_comm_close(engine_comm->net_comm);
    engine_comm->net_comm = NULL;
    engine_wake(engine_comm);
}

/* An order of which there can be many. */
struct posted_message {
    struct message message;
    struct engine_comm *engine_comm;
    struct leave_event *leave_event;
    uint32_t member, sync_point;
};

static void run_posted(struct message *message)
{
    CLEANUP(free_pointer)
    struct posted_message *order = CONTAINER_OF(message, struct posted_message, message);
    engine_wake(order->engine_comm);
    if (order->leave_event)
        engine_comm_note_leave_event(order->engine_comm, order->leave_event);
    else
        member_forget(&order->engine_comm->members[order->member], order->sync_point);
}

/* --- Orders --- */

struct engine_comm *engine_comm_open(const struct rank_map *rank_map,
                                     const struct engine_comm_listener *listener, void *context)
{
    uint32_t count = rank_map->shm.members;
    struct engine_comm *engine_comm =
        calloc(1, sizeof *engine_comm + count * sizeof *engine_comm->members);
    if (!engine_comm)
        return NULL;
    engine_comm->rank_map = rank_map;
    engine_comm->shm = &rank_map->shm;
    engine_comm->listener = listener;
    engine_comm->context = context;
    engine_comm->member_count = count;
    engine_comm->shm->header->futex = COUNTER_START;
    list_init(&engine_comm->op_queues);
    list_init(&engine_comm->active_op_queues);
    for (uint32_t index = 0; index < count; index++) {
        struct member *member = &engine_comm->members[index];
        member->engine_comm = engine_comm;
        member->index = index;
        member->rank = rank_map_rank(rank_map, index);
        member->rank_block = &rank_map->shm.rank_blocks[index];
        member->rank_block->submitted = member->rank_block->accepted = member->accepted =
            COUNTER_START;
        list_init(&member->watches);
        list_init(&member->spare_calls);
    }
    engine_post(&engine_comm->open, run_open);
    return engine_comm;
}

void engine_comm_post_failure(struct engine_comm *engine_comm, const struct error *err)
{
    if (engine_comm->failure_posted)
        return;
    engine_comm->failure_posted = true;
    engine_comm->posted_error = *err;
    engine_post(&engine_comm->fail, run_fail);
}

/* For an order that could not be given. */
static void engine_comm_refuse(struct engine_comm *engine_comm, const struct error *err)
{
    bool first = !engine_comm->failure_posted;
    engine_comm_post_failure(engine_comm, err);
    if (first)
        engine_comm->listener->failed(engine_comm->context, err, true);
}

void engine_comm_post_submit(struct engine_comm *engine_comm, uint32_t member,
                             const Colld__Submit *submit)
{
    struct error err;
    struct engine_call *call = call_decode(&engine_comm->members[member], submit, &err);
    if (call)
        engine_post(&call->message, run_submit);
    else
        engine_comm_refuse(engine_comm, &err);
}

static void engine_comm_post(struct posted_message order)
{
    struct posted_message *copy = malloc(sizeof *copy);
    if (!copy) {
        free(order.leave_event);
        engine_comm_refuse(order.engine_comm,
                           &(struct error){COLL_ERR_NO_MEMORY, "colld is out of memory"});
        return;
    }
    *copy = order;
    engine_post(&copy->message, run_posted);
}

void engine_comm_post_forget(struct engine_comm *engine_comm, uint32_t member, uint32_t sync_point)
{
    engine_comm_post((struct posted_message){
        .engine_comm = engine_comm, .member = member, .sync_point = sync_point});
}

void engine_comm_post_leave_event(struct engine_comm *engine_comm, struct leave_event *leave_event)
{
    engine_comm_post(
        (struct posted_message){.engine_comm = engine_comm, .leave_event = leave_event});
}

void engine_comm_post_leave(struct engine_comm *engine_comm, uint32_t member, bool died)
{
    engine_comm->members[member].died = died;
    engine_post(&engine_comm->members[member].leave, run_leave);
}

bool engine_comm_first_timeout(struct engine_comm *engine_comm, uint32_t member)
{
    bool first = !engine_comm->members[member].timed_out;
    engine_comm->members[member].timed_out = true;
    return first;
}

void engine_comm_post_close(struct engine_comm *engine_comm)
{
    engine_post(&engine_comm->close, run_close);
}
