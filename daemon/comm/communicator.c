#include "daemon/comm/communicator.h"

#include "base/text.h"
#include "daemon/comm/observer.h"
#include "daemon/comm/pools.h"
#include "daemon/comm/reattach.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/comm/stall.h"
#include "daemon/core/log.h"
#include "daemon/core/worker.h"
#include "daemon/device/host.h"

#include <errno.h>
#include <sys/eventfd.h>

/* What the daemon holds for each member, and touches of its part of the shm segment, at least. */
#define MEMBER_BYTES (48 * KIB)
#define BYTES_PER_RANK 48 /* in the rank map, and for shrinks and leaves */

static struct list communicators = {&communicators, &communicators};
static struct hash_table by_id; /* made with the first */

const struct list *communicators_all(void)
{
    return &communicators;
}

struct communicator *communicator_find(const struct coord_conn *coord_conn, uint64_t id)
{
    for (struct hash_node *node = NULL;
         by_id.buckets && (node = hash_table_find(&by_id, id, node));)
        if (CONTAINER_OF(node, struct communicator, by_id)->coord_conn == coord_conn)
            return CONTAINER_OF(node, struct communicator, by_id);
    return NULL;
}

void communicator_tell(struct communicator *communicator, Colld__Peer__Message__BodyCase body_case,
                       const void *body)
{
    if (communicator->coord_conn)
        control_conn_send(&communicator->coord_conn->conn, communicator->rank_map.id, body_case,
                          body);
}

/* On the worker thread, since the shm segment's pages may go with it. */
static void communicator_destroy(struct message *message)
{
    struct communicator *communicator = CONTAINER_OF(message, struct communicator, release);
    struct rank_map *rank_map = &communicator->rank_map;
    shm_unmap(&rank_map->shm);
    close_fd(&communicator->shm_fd);
    close_fd(&rank_map->doorbell);
    close_fd(&rank_map->net_doorbell);
    charge_refund(&communicator->for_memory);
    charge_refund(&communicator->for_fds);
    charge_refund(&communicator->for_mapping);
    free(rank_map->net_members);
    placement_clear(&rank_map->placement);
    free(rank_map->nodes);
    free(rank_map->net_addresses);
    free(rank_map->pids);
    free(rank_map->global_ranks);
    free(rank_map->owners);
    free(communicator->takeover.left);
    free(communicator->takeover.leaves);
    free(communicator);
}

void communicator_free(struct communicator *communicator)
{
    shrink_client_free(communicator->shrink_client);
    network_release(&communicator->network_hold);
    pools_clear(&communicator->pools);
    worker_post_for(communicator->rank_map.account, &communicator->release, communicator_destroy);
}

void communicator_fail(struct communicator *communicator, const struct error *err, bool spread)
{
    if (communicator->err.status || communicator->closing)
        return;
    communicator->err = *err;
    struct log_subject subject = {communicator->name, communicator->rank_map.id, communicator->user,
                                  err->status, communicator->labels.job};
    log_about(LOG_NOTICE, &subject, "%s", err->text);
    comm_observer->failed(communicator);
    engine_comm_post_failure(communicator->engine_comm, err);
    communicator->takeover.failure_sent = spread;
    if (spread && communicator->coord_conn)
        control_conn_send_failure(&communicator->coord_conn->conn, communicator->rank_map.id, err);
    uint32_t members = communicator->rank_map.shm.members;
    for (uint32_t member = 0; member < members; member++) {
        if (!communicator->memberships[member])
            continue;
        /* Other nodes may have started, and must not take those who are refused here for dead. */
        if (communicator->started)
            membership_orphan_joins(communicator->memberships[member]);
        else
            shrink_client_note_move(communicator->shrink_client, member);
    }
    shrink_client_send(communicator->shrink_client);
    for (uint32_t member = 0; member < members; member++)
        if (!communicator->started && communicator->memberships[member])
            membership_refuse(communicator->memberships[member], err);
}

void communicator_lose_coord_conn(struct communicator *communicator, const struct error *err)
{
    list_remove(&communicator->of_coord_conn);
    communicator->coord_conn = NULL;
    if (takeover_is_possible(communicator)) {
        takeover_begin(communicator);
        return;
    }
    const struct rank_map *rank_map = &communicator->rank_map;
    struct error own;
    error_format(&own, err->status, "\"%s\": %s", rank_map->name, err->text);
    if (communicator->coordinator_node < rank_map->placement.node_count &&
        communicator->coordinator_node != rank_map->self) {
        text_append(own.text, sizeof own.text, "; it had ");
        text_append_global_ranks(
            own.text, sizeof own.text, rank_map->global_ranks,
            placement_ranks(&rank_map->placement, communicator->coordinator_node),
            placement_members(&rank_map->placement, communicator->coordinator_node));
    }
    communicator_fail(communicator, &own, false);
    takeover_end(communicator);
}

void error_exited_while_joining(struct error *err, const struct rank_map *rank_map, uint32_t member)
{
    error_format(err, COLL_ERR_PEER_LOST, "join \"%s\": ", rank_map->name);
    rank_map_describe(rank_map, rank_map_rank(rank_map, member), err->text, sizeof err->text);
    text_append(err->text, sizeof err->text, " exited while it waited");
}

/* Once prepared, only the coordinator decides, so that all nodes start or none does. */
static void communicator_report(struct communicator *communicator, const struct error *err,
                                bool spread)
{
    if (communicator->started || !communicator->prepared || !communicator->coord_conn) {
        communicator_fail(communicator, err, spread);
    } else if (!communicator->reported.status) {
        communicator->reported = *err;
        control_conn_send_failure(&communicator->coord_conn->conn, communicator->rank_map.id, err);
    }
}

void communicator_remove(struct communicator *communicator, uint32_t member, bool died)
{
    communicator->memberships[member] = NULL;
    communicator->notes.died[member] = died;
    if (service.stopping) /* A stop ends the jobs, and no rank is to start the daemon again. */
        communicator->rank_map.shm.header->final = true;
    if (!communicator->started) {
        struct error err;
        error_exited_while_joining(&err, &communicator->rank_map, member);
        communicator_report(communicator, &err, true);
    }
    shrink_client_send(communicator->shrink_client);
    engine_comm_post_leave(communicator->engine_comm, member, died);
}

bool communicator_lacks(const struct communicator *communicator, uint32_t member)
{
    return !communicator->memberships[member] && !reattach_awaits(communicator, member);
}

bool communicator_has_gpus(const struct communicator *communicator)
{
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++)
        if (communicator->memberships[member] && communicator->memberships[member]->has_gpu)
            return true;
    return false;
}

static void on_opened(void *context)
{
    struct communicator *communicator = context;
    communicator->prepared = true;
    if (communicator->started) /* under an earlier daemon */
        return;
    Colld__Peer__Prepared prepared = COLLD__PEER__PREPARED__INIT;
    prepared.has_gpus = communicator_has_gpus(communicator);
    communicator_tell(communicator, PEER_BODY(PREPARED), &prepared);
}

static void on_failed(void *context, const struct error *err, bool spread)
{
    communicator_report(context, err, spread);
}

static void on_stalled(void *context, uint32_t member, uint32_t op_queue, uint64_t timeout_ms)
{
    stall_time_out(context, member, op_queue, timeout_ms);
}

void communicator_tell_leave(struct communicator *communicator,
                             const struct leave_event *leave_event)
{
    Colld__Peer__LeaveEvent message = COLLD__PEER__LEAVE_EVENT__INIT;
    message.rank = leave_event->rank;
    message.died = leave_event->died;
    message.exited_well = leave_event->exited_well;
    message.n_op_queues = message.n_finished = leave_event->count;
    message.op_queues = leave_event->op_queues;
    message.finished = leave_event->finished;
    communicator_tell(communicator, PEER_BODY(LEAVE_EVENT), &message);
}

void communicator_tell_passed(struct communicator *communicator, bool found)
{
    Colld__Peer__Backlog backlog = COLLD__PEER__BACKLOG__INIT;
    backlog.found = found;
    communicator_tell(communicator, PEER_BODY(BACKLOG), &backlog);
}

/* A coordinator that is taking over does not yet have all nodes. It is told once it has. */
static void on_passed(void *context, bool found)
{
    struct communicator *communicator = context;
    communicator->has_passed = true;
    if (communicator->takeover.phase != TAKEOVER_ASKED)
        communicator_tell_passed(communicator, found);
}

void communicator_release(struct communicator *communicator)
{
    if (--communicator->staying)
        return;
    communicator_tell(communicator, PEER_BODY(CLOSED),
                      &(Colld__Peer__Closed)COLLD__PEER__CLOSED__INIT);
    list_remove(&communicator->of_coord_conn);
    list_remove(&communicator->node);
    hash_table_remove(&by_id, &communicator->by_id);
    comm_observer->ended(communicator);
    communicator->coord_conn = NULL;
    communicator->closing = true;
    shrink_client_free(communicator->shrink_client);
    communicator->shrink_client = NULL;
    engine_comm_post_close(communicator->engine_comm);
}

static void on_departed(void *context, const struct leave_event *leave_event)
{
    struct communicator *communicator = context;
    const struct placement *placement = &communicator->rank_map.placement;
    if (leave_event && placement->node_count > 1) {
        communicator->takeover.leaves[placement->member_of[leave_event->rank]] = leave_event;
        communicator_tell_leave(communicator, leave_event);
    }
    if (communicator->staying == 1)
        takeover_linger(communicator);
    communicator_release(communicator);
}

static void on_closed(void *context)
{
    communicator_free(context);
    service_release();
}

static char *communicator_home(const struct communicator *communicator)
{
    const struct shrink_client *client = communicator->shrink_client;
    for (uint32_t node = 0; *communicator->coord_conn->coordinator && node < client->node_count;
         node++)
        if (*client->candidates[node].address)
            return client->candidates[node].address;
    return communicator->coord_conn->coordinator;
}

static uint32_t doorbell_count(const struct rank_map *rank_map)
{
    return rank_map->placement.node_count > 1 ? 2 : 1;
}

/*
 * Spares hear last. If this daemon is killed halfway, the ranks that have not heard go on from
 * their old communicator. They must not be a majority there while others are one here, with the
 * spares.
 */
static void communicator_accept(struct communicator *communicator, Colld__Joined *joined,
                                bool spares)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    const int fds[] = {communicator->shm_fd, rank_map->doorbell, rank_map->net_doorbell};
    for (uint32_t member = 0; member < rank_map->shm.members; member++) {
        struct membership *membership = communicator->memberships[member];
        if (membership && membership->join.spare == spares)
            membership_accept(membership, joined, fds);
    }
}

static void communicator_start(struct communicator *communicator, const Colld__Peer__Start *start)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint32_t members = rank_map->shm.members;
    if (communicator->started || communicator->err.status)
        return;
    communicator->started = true;
    shrink_client_note_start(communicator->shrink_client);
    Colld__Joined joined = COLLD__JOINED__INIT;
    joined.communicator = rank_map->id;
    joined.n_local_ranks = members;
    joined.local_ranks = (uint32_t *)placement_ranks(&rank_map->placement, rank_map->self);
    joined.global_of_rank = rank_map->global_ranks;
    joined.n_global_of_rank = rank_map->global_ranks ? rank_map->placement.size : 0;
    joined.round_bytes = node_round_bytes(&rank_map->placement);
    joined.size = rank_map->placement.size;
    joined.nodes = rank_map->placement.node_count;
    joined.n_node_of = joined.nodes > 1 ? joined.size : 0;
    joined.node_of = rank_map->placement.node_of;
    joined.n_tuning = SWITCH_COUNT;
    joined.tuning = (uint64_t *)rank_map->tuning.from;
    joined.coordinator = communicator->coord_conn->coordinator;
    joined.home = communicator_home(communicator);
    joined.orphans = communicator->shrink_client->orphans;
    joined.has_gpus = start->has_gpus;
    joined.direct = joined.all_on_gpus = true;
    for (uint32_t member = 0; member < members; member++) {
        const struct membership *membership = communicator->memberships[member];
        if (!membership)
            continue;
        joined.direct &= membership->direct;
        joined.all_on_gpus &= membership->has_gpu;
        for (uint32_t other = 0; membership->has_gpu && other < member; other++)
            joined.gpus_shared |=
                communicator->memberships[other] &&
                !memcmp(communicator->memberships[other]->gpu, membership->gpu, GPU_UUID_BYTES);
    }
    communicator_accept(communicator, &joined, false);
    communicator_accept(communicator, &joined, true);
    close_fd(&communicator->shm_fd);
    charge_refund(&communicator->for_fds);
    charge_adopt(&communicator->for_fds, rank_map->account, QUOTA_DESCRIPTORS,
                 doorbell_count(rank_map));
    if (communicator->reported.status)
        communicator_fail(communicator, &communicator->reported, true);
}

static bool communicator_note_leave_event(struct communicator *communicator,
                                          const Colld__Peer__LeaveEvent *message)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    if (message->rank >= rank_map->placement.size || message->n_op_queues != message->n_finished)
        return false;
    bool known = communicator->takeover.left[message->rank];
    communicator->takeover.left[message->rank] = true;
    if (known || rank_map_is_local(rank_map, message->rank))
        return true;
    struct leave_event *leave_event = leave_event_new(message->n_op_queues);
    if (!leave_event) {
        communicator_fail(communicator, &out_of_memory, true);
        return true;
    }
    leave_event->rank = message->rank;
    leave_event->died = message->died;
    leave_event->exited_well = message->exited_well;
    for (size_t i = 0; i < leave_event->count; i++) {
        leave_event->op_queues[i] = message->op_queues[i];
        leave_event->finished[i] = message->finished[i];
    }
    engine_comm_post_leave_event(communicator->engine_comm, leave_event);
    return true;
}

bool communicator_receive(struct communicator *communicator, const Colld__Peer__Message *message)
{
    struct error err;
    switch (message->body_case) {
    case PEER_BODY(START):
        communicator_start(communicator, message->start);
        takeover_end(communicator);
        return true;
    case PEER_BODY(FAILURE):
        error_from_peer(&err, message->failure->status, message->failure->text);
        communicator->takeover.failure_heard = true;
        communicator->cancelled = !communicator->started && !communicator->err.status;
        communicator_fail(communicator, &err, false);
        takeover_end(communicator);
        return true;
    case PEER_BODY(LEAVE_EVENTS):
        for (size_t i = 0; i < message->leave_events->n_events; i++)
            if (!communicator_note_leave_event(communicator, message->leave_events->events[i]))
                return false;
        takeover_note_leaves(communicator);
        return true;
    case PEER_BODY(BACKLOG):
        if (communicator->has_passed)
            engine_comm_post_passed(communicator->engine_comm, message->backlog->found);
        communicator->has_passed = false;
        return true;
    case PEER_BODY(STRAGGLER_QUERY):
        stall_answer_straggler_query(communicator, message->straggler_query);
        return true;
    case PEER_BODY(WARNING):
        log_about(LOG_WARNING,
                  &(struct log_subject){communicator->name, communicator->rank_map.id,
                                        communicator->user, COLL_OK, communicator->labels.job},
                  "%s", message->warning->text);
        return true;
    case PEER_BODY(QUESTION):
        comm_observer->question(communicator, message->question);
        return true;
    default:
        return false;
    }
}

struct communicator *communicator_new(struct coord_conn *coord_conn, uint64_t id,
                                      const Colld__Peer__Form *form)
{
    struct communicator *communicator =
        calloc(1, sizeof *communicator + form->n_join_ids * sizeof(struct membership *));
    if (!communicator)
        return NULL;
    communicator->coord_conn = coord_conn;
    communicator->rank_map =
        (struct rank_map){.id = id, .weight = 1, .doorbell = -1, .net_doorbell = -1};
    list_init(&communicator->pools);
    communicator->shm_fd = -1;
    communicator->coordinator_node = form->coordinator;
    return communicator;
}

static bool communicator_add_net_members(struct communicator *communicator)
{
    struct rank_map *rank_map = &communicator->rank_map;
    if (rank_map->placement.node_count == 1)
        return true;
    rank_map->net_doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    rank_map->net_members = calloc(rank_map->shm.members, sizeof *rank_map->net_members);
    for (uint32_t member = 0; rank_map->net_members && member < rank_map->shm.members; member++) {
        rank_map->net_members[member].rank = rank_map_rank(rank_map, member);
        memcpy(rank_map->net_members[member].pci_address,
               communicator->memberships[member]->gpu_pci_address, NET_PCI_BYTES);
        for (int kind = 0; kind < NET_QUEUE_KINDS; kind++)
            rank_map->net_members[member].queues[kind] =
                shm_net_queue(&rank_map->shm, member, kind);
    }
    return rank_map->net_doorbell >= 0 && rank_map->net_members;
}

static coll_status communicator_charge(struct communicator *communicator, struct error *err)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    const struct placement *placement = &rank_map->placement;
    uint64_t for_queues = op_queue_count(placement->size) *
                          (sizeof(struct queue_head) + sizeof(struct kernel_progress));
    uint64_t bytes =
        placement_members(placement, rank_map->self) * (MEMBER_BYTES + for_queues) +
        (uint64_t)placement->size * BYTES_PER_RANK +
        placement->node_count * (sizeof(struct rank_map_node) + sizeof(struct net_address));
    if (charge_take(&communicator->for_memory, rank_map->account, QUOTA_HOST_MEMORY, bytes, err) ||
        charge_take(&communicator->for_fds, rank_map->account, QUOTA_DESCRIPTORS,
                    1 + doorbell_count(rank_map), err))
        return err->status;
    return charge_take(&communicator->for_mapping, rank_map->account, QUOTA_MAPPINGS, 1, err);
}

static coll_status segment_create(struct communicator *communicator, uint32_t members,
                                  uint32_t size, struct error *err)
{
    struct rank_map *rank_map = &communicator->rank_map;
    if (host_create_file("colld-shm", shm_bytes(members, size), &communicator->shm_fd, err) ||
        shm_map(&rank_map->shm, communicator->shm_fd, members, size, err))
        return err->status;
    rank_map->shm.header->futex = COUNTER_START;
    rank_map->shm.header->daemon = service.id;
    for (uint32_t member = 0; member < members; member++) {
        struct rank_block *rank_block = &rank_map->shm.rank_blocks[member];
        rank_block->submitted = rank_block->accepted = COUNTER_START;
        rank_block->pid = rank_map->pids[rank_map_rank(rank_map, member)];
        rank_block->standing = communicator->memberships[member]->origin ? STANDING_DERIVED : 0;
    }
    return COLL_OK;
}

coll_status communicator_open(struct communicator *communicator, const Colld__Peer__Form *form,
                              struct error *err)
{
    static const struct engine_comm_listener listener = {on_opened,   on_failed, on_stalled,
                                                         on_departed, on_passed, on_closed};
    struct rank_map *rank_map = &communicator->rank_map;
    uint32_t members = (uint32_t)form->n_join_ids, size = (uint32_t)form->n_node_of_rank;
    if (communicator_charge(communicator, err) ||
        (communicator->shm_fd < 0 && segment_create(communicator, members, size, err)))
        return err->status;
    rank_map->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    communicator->shrink_client = shrink_client_new(communicator, form);
    communicator->takeover.left = calloc(size, sizeof(bool));
    communicator->takeover.leaves = calloc(members, sizeof(struct leave_event *));
    if (rank_map->doorbell < 0 || (!by_id.buckets && !hash_table_init(&by_id)) ||
        !communicator->takeover.left || !communicator->takeover.leaves ||
        !communicator_add_net_members(communicator) || !communicator->shrink_client ||
        !(communicator->engine_comm = engine_comm_open(rank_map, &listener, communicator)))
        return error_set(err, COLL_ERR_NO_MEMORY,
                         "colld on node %s cannot hold another communicator: %s", service.node,
                         strerror(errno));
    if (communicator->coord_conn->conn.remote)
        network_hold(&communicator->network_hold);
    service_hold();
    communicator->staying = members;
    list_append(&communicators, &communicator->node);
    hash_table_insert(&by_id, &communicator->by_id, rank_map->id);
    comm_observer->opened(communicator);
    list_append(&communicator->coord_conn->communicators, &communicator->of_coord_conn);
    for (uint32_t member = 0; member < members; member++)
        if (communicator->memberships[member])
            membership_bind(communicator->memberships[member], communicator, member);
    shrink_client_attach(communicator->shrink_client, communicator->coord_conn);
    return COLL_OK;
}
