/* An engine comm's life: the control loop's orders, failure, and what the control loop is told. */
#include "base/text.h"
#include "daemon/engine/state/state.h"

#include <stdarg.h>
#include <stdio.h>

#define COMM_OF(message, name) CONTAINER_OF(message, struct engine_comm, name)

/* --- On the control loop --- */

static void deliver_opened(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, opened);
    comm->listener->opened(comm->context);
}

static void deliver_failed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, has_failed);
    if (!comm->failure_posted) {
        comm->failure_posted = true;
        comm->listener->failed(comm->context, &comm->err, !comm->failure_is_local);
    }
}

static void deliver_stalled(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, has_stalled);
    comm->listener->stalled(comm->context, comm->stall.member, comm->stall.op_queue,
                            comm->stall.timeout_ms);
}

static void deliver_left(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, departed);
    member->comm->listener->left(member->comm->context, member->event);
}

static void deliver_closed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, closed);
    for (uint32_t rank = 0; comm->leave_events && rank < comm->shm->size; rank++)
        free(comm->leave_events[rank]);
    free(comm->leave_events);
    comm->listener->closed(comm->context);
    free(comm);
}

/* --- On the engine --- */

void engine_comm_fail(struct engine_comm *comm, const struct error *err)
{
    if (comm->failed)
        return;
    comm->failed = true;
    comm->err = *err;
    struct shm_header *header = comm->shm->header;
    atomic_store(&header->halted, 1);
    memcpy(header->text, err->text, strlen(err->text) + 1);
    atomic_store(&header->status, err->status);
    shm_wake(comm->shm, EVERY_MEMBER);
    net_comm_close(comm->net_comm);
    comm->net_comm = NULL;
    engine_thread_wake(comm);
    engine_tell_control(&comm->has_failed, deliver_failed);
}

void engine_comm_fail_with(struct engine_comm *comm, coll_status status, const char *format, ...)
{
    struct error err = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err.text, sizeof err.text, format, arguments);
    va_end(arguments);
    engine_comm_fail(comm, &err);
}

void engine_comm_stall(struct engine_comm *comm, const struct engine_call *call)
{
    if (comm->stalled)
        return;
    comm->stalled = true;
    comm->stall.member = call->member->index;
    comm->stall.op_queue = call->request.op_queue;
    comm->stall.timeout_ms = call->request.timeout_ms;
    engine_tell_control(&comm->has_stalled, deliver_stalled);
}

static enum comm_progress engine_comm_wind_down(struct engine_comm *comm)
{
    list_for_each(struct engine_queue, queue, &comm->queues, in_comm)
        if (engine_queue_is_quiet(queue))
            engine_queue_free(queue);
    if ((comm->failed && !engine_comm_release_streams(comm)) || !list_empty(&comm->queues))
        return PROGRESS_NONE;
    for (uint32_t member = 0; member < comm->member_count; member++)
        member_clear(&comm->members[member]);
    if (!comm->closing)
        return PROGRESS_NONE;
    engine_thread_remove(comm);
    engine_tell_control(&comm->closed, deliver_closed);
    return PROGRESS_CLOSED;
}

enum comm_progress engine_comm_progress(struct engine_comm *comm)
{
    comm->polling = comm->arriving = false;
    if (comm->failed || comm->closing)
        return engine_comm_wind_down(comm);
    bool moved = false;
    for (uint32_t member = 0; member < comm->member_count; member++)
        moved |= member_progress(&comm->members[member]);
    list_for_each(struct engine_queue, queue, &comm->active_queues, in_active)
        moved |= !comm->failed && !comm->arriving && engine_queue_progress(queue);
    /* The first op queue may have used up the allowance, so another comes first next time. */
    if (comm->allowance <= 0 && !list_empty(&comm->active_queues)) {
        struct list *first = comm->active_queues.next;
        list_remove(first);
        list_append(&comm->active_queues, first);
    }
    if (comm->dead)
        engine_comm_check_dead(comm);
    return moved || comm->failed ? PROGRESS_SOME : PROGRESS_NONE;
}

static void on_link_lost(void *context, uint32_t node, const char *why)
{
    struct engine_comm *comm = context;
    const struct rank_map *rank_map = comm->rank_map;
    char ranks[128] = "";
    text_append_ranks(ranks, sizeof ranks, placement_ranks(&rank_map->placement, node),
                      placement_members(&rank_map->placement, node));
    engine_comm_fail_with(comm, COLL_ERR_PEER_LOST, "\"%s\": lost the link to node %s, with %s: %s",
                          rank_map->name, rank_map->nodes[node].name, ranks, why);
}

/* If a node's card was the trouble, names both nodes: the net cannot, and all nodes hear this. */
static const struct error *error_name_nodes(const struct rank_map *rank_map, struct error *err)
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

static bool engine_comm_open_net(struct engine_comm *comm, struct error *err)
{
    const struct rank_map *rank_map = comm->rank_map;
    if (net_comm_open(engine_net(), rank_map->id, rank_map->net_addresses,
                      rank_map->placement.node_count, rank_map->self, on_link_lost, comm,
                      &comm->net_comm, err))
        return false;
    comm->incast_eager_bytes =
        net_comm_expect_incast(comm->net_comm, most_pairs(&rank_map->placement));
    return true;
}

static void handle_open(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, open);
    const struct rank_map *rank_map = comm->rank_map;
    struct error err;
    if (!engine_thread_add(comm))
        engine_comm_fail_with(comm, COLL_ERR_NO_MEMORY, "colld cannot watch another communicator");
    else if (rank_map->placement.node_count > 1 && !engine_comm_open_net(comm, &err))
        engine_comm_fail(comm, error_name_nodes(rank_map, &err));
    else
        engine_tell_control(&comm->opened, deliver_opened);
}

static void handle_submit(struct message *message)
{
    struct engine_call *call = CONTAINER_OF(message, struct engine_call, message);
    engine_thread_wake(call->member->comm);
    member_intake(call->member, call);
}

static void handle_leave(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, leave);
    engine_thread_wake(member->comm);
    member_leave(member);
    engine_tell_control(&member->departed, deliver_left);
}

static void handle_fail(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, fail);
    engine_comm_fail(comm, &comm->posted_error);
}

static void handle_close(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, close);
    comm->closing = true;
    net_comm_close(comm->net_comm);
    comm->net_comm = NULL;
    engine_thread_wake(comm);
}

/* An order of which there can be many. */
struct posted_message {
    struct message message;
    struct engine_comm *comm;
    struct leave_event *event;
    uint32_t member, sync_point;
};

static void handle_posted(struct message *message)
{
    CLEANUP(free_pointer)
    struct posted_message *posted = CONTAINER_OF(message, struct posted_message, message);
    engine_thread_wake(posted->comm);
    if (posted->event)
        engine_comm_note_leave(posted->comm, posted->event);
    else
        member_forget(&posted->comm->members[posted->member], posted->sync_point);
}

/* --- Orders --- */

struct engine_comm *engine_comm_open(const struct rank_map *rank_map,
                                     const struct engine_comm_listener *listener, void *context)
{
    uint32_t count = rank_map->shm.members;
    struct engine_comm *comm = calloc(1, sizeof *comm + count * sizeof *comm->members);
    if (!comm)
        return NULL;
    comm->rank_map = rank_map;
    comm->shm = &rank_map->shm;
    comm->listener = listener;
    comm->context = context;
    comm->member_count = count;
    comm->shm->header->futex = COUNTER_START;
    list_init(&comm->queues);
    list_init(&comm->active_queues);
    for (uint32_t index = 0; index < count; index++) {
        struct member *member = &comm->members[index];
        member->comm = comm;
        member->index = index;
        member->rank = rank_map_rank(rank_map, index);
        member->rank_block = &rank_map->shm.rank_blocks[index];
        member->rank_block->submitted = member->rank_block->accepted = member->accepted =
            COUNTER_START;
        list_init(&member->watches);
        list_init(&member->spare_calls);
    }
    engine_post(&comm->open, handle_open);
    return comm;
}

void engine_comm_post_failure(struct engine_comm *comm, const struct error *err)
{
    if (comm->failure_posted)
        return;
    comm->failure_posted = true;
    comm->posted_error = *err;
    engine_post(&comm->fail, handle_fail);
}

/* For an order that could not be given. */
static void engine_comm_fail_from_control(struct engine_comm *comm, const struct error *err)
{
    bool first = !comm->failure_posted;
    engine_comm_post_failure(comm, err);
    if (first)
        comm->listener->failed(comm->context, err, true);
}

void engine_comm_post_submit(struct engine_comm *comm, uint32_t member, const Colld__Submit *submit)
{
    struct error err;
    struct engine_call *call = engine_call_decode(&comm->members[member], submit, &err);
    if (call)
        engine_post(&call->message, handle_submit);
    else
        engine_comm_fail_from_control(comm, &err);
}

static void engine_comm_post(struct posted_message posted)
{
    struct posted_message *copy = malloc(sizeof *copy);
    if (!copy) {
        free(posted.event);
        engine_comm_fail_from_control(
            posted.comm, &(struct error){COLL_ERR_NO_MEMORY, "colld is out of memory"});
        return;
    }
    *copy = posted;
    engine_post(&copy->message, handle_posted);
}

void engine_comm_post_forget(struct engine_comm *comm, uint32_t member, uint32_t sync_point)
{
    engine_comm_post(
        (struct posted_message){.comm = comm, .member = member, .sync_point = sync_point});
}

void engine_comm_post_leave_event(struct engine_comm *comm, struct leave_event *event)
{
    engine_comm_post((struct posted_message){.comm = comm, .event = event});
}

void engine_comm_post_leave(struct engine_comm *comm, uint32_t member, bool died)
{
    comm->members[member].died = died;
    engine_post(&comm->members[member].leave, handle_leave);
}

bool engine_comm_first_timeout(struct engine_comm *comm, uint32_t member)
{
    bool first = !comm->members[member].timed_out;
    comm->members[member].timed_out = true;
    return first;
}

void engine_comm_post_close(struct engine_comm *comm)
{
    engine_post(&comm->close, handle_close);
}
