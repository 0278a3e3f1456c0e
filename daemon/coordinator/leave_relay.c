#include "daemon/coordinator/leave_relay.h"

#define FIRST_PAUSE_MS 10
#define PAUSE_GROWTH 4
#define PROMPT_BATCHES 5 /* besides that of the first death */
#define LATE_PAUSE_MS 200
#define MOST_GATHERED_BYTES (4 * MIB) /* well within the limit on a message */

static void leave_relay_send(struct coord_comm *comm, bool promptly)
{
    bool any = comm->leaves.gathered.n_events && !comm->verdict.status;
    for (uint32_t node = 0; any && node < comm->placement.node_count; node++) {
        struct node_conn *node_conn = comm->comm_nodes[node].node_conn;
        if (node_conn)
            (promptly ? control_conn_send : control_conn_send_later)(
                &node_conn->conn, comm->id, PEER_BODY(LEAVE_EVENTS), &comm->leaves.gathered);
    }
    coord_comm_drop_leaves(comm);
}

void leave_relay_flush(struct coord_comm *comm)
{
    leave_relay_send(comm, false);
}

static void on_pause_over(uv_timer_t *timer)
{
    struct coord_comm *comm = CONTAINER_OF(timer, struct coord_comm, leaves.timer);
    if (!comm->leaves.gathered.n_events)
        return;
    leave_relay_send(comm, comm->leaves.batches++ < PROMPT_BATCHES);
    comm->leaves.pause_ms = comm->leaves.batches < PROMPT_BATCHES
                                ? max_u64(PAUSE_GROWTH * comm->leaves.pause_ms, FIRST_PAUSE_MS)
                                : LATE_PAUSE_MS;
    uv_timer_start(timer, on_pause_over, comm->leaves.pause_ms, 0);
}

static Colld__Peer__LeaveEvent *event_copy(const Colld__Peer__LeaveEvent *event, size_t bytes)
{
    CLEANUP(free_pointer) uint8_t *packed = malloc(bytes + 1);
    if (!packed)
        return NULL;
    colld__peer__leave_event__pack(event, packed);
    return colld__peer__leave_event__unpack(NULL, bytes, packed);
}

void leave_relay_add(struct coord_comm *comm, const Colld__Peer__LeaveEvent *event)
{
    Colld__Peer__LeaveEvents *gathered = &comm->leaves.gathered;
    size_t bytes = colld__peer__leave_event__get_packed_size(event);
    if (!gathered->events)
        gathered->events = calloc(comm->placement.size, sizeof(Colld__Peer__LeaveEvent *));
    if (!gathered->events || !(gathered->events[gathered->n_events] = event_copy(event, bytes))) {
        coord_comm_fail(comm, &out_of_memory);
        return;
    }
    gathered->n_events++;
    comm->leaves.bytes += bytes;
    bool crashed = event->died && !event->exited_well;
    if ((event->died && !comm->leaves.has_dead) || (crashed && !comm->leaves.has_crashed))
        leave_relay_send(comm, true);
    else if (!uv_is_active((uv_handle_t *)&comm->leaves.timer))
        on_pause_over(&comm->leaves.timer);
    else if (comm->leaves.bytes > MOST_GATHERED_BYTES || gathered->n_events == comm->placement.size)
        leave_relay_flush(comm);
    comm->leaves.has_dead |= event->died;
    comm->leaves.has_crashed |= crashed;
}
