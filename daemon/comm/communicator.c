#include "daemon/comm/communicator.h"

#include "base/text.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/core/log.h"
#include "daemon/device/device.h"
#include "daemon/ras/history.h"
#include "daemon/ras/query.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/trace.h"

#include <errno.h>
#include <sys/eventfd.h>

static struct list communicators = {&communicators, &communicators};

const struct list *communicators_all(void)
{
    return &communicators;
}

void communicator_tell(struct communicator *communicator, Colld__Peer__Message__BodyCase body_case,
                       const void *body)
{
    if (communicator->uplink)
        peer_send(&communicator->uplink->peer, communicator->roster.id, body_case, body);
}

static void communicator_free(struct communicator *communicator)
{
    struct roster *roster = &communicator->roster;
    petition_free(communicator->petition);
    board_unmap(&roster->board);
    close_fd(&communicator->board_fd);
    close_fd(&roster->doorbell);
    placement_clear(&roster->placement);
    free(roster->nodes);
    free(roster->cards);
    free(roster->pids);
    free(roster->owners);
    free(communicator);
}

void communicator_fail(struct communicator *communicator, const struct fault *fault, bool spread)
{
    if (communicator->fault.status || communicator->closing)
        return;
    communicator->fault = *fault;
    struct log_subject subject = {communicator->name, communicator->roster.id, communicator->user,
                                  fault->status};
    log_about(LOG_NOTICE, &subject, "%s", fault->text);
    metrics_count_error(communicator->user, ERROR_IN_COMMUNICATOR, fault->status);
    team_order_failure(communicator->team, fault);
    if (spread && communicator->uplink)
        peer_send_failure(&communicator->uplink->peer, communicator->roster.id, fault);
    uint32_t members = communicator->roster.board.members;
    for (uint32_t member = 0; member < members; member++) {
        if (!communicator->memberships[member])
            continue;
        /* Other nodes may have started, and must not take those who are refused here for dead. */
        if (communicator->started)
            membership_orphan_joins(communicator->memberships[member]);
        else
            petition_note_move(communicator->petition, member);
    }
    petition_send(communicator->petition);
    for (uint32_t member = 0; member < members; member++)
        if (!communicator->started && communicator->memberships[member])
            membership_refuse(communicator->memberships[member], fault);
}

void communicator_lose_uplink(struct communicator *communicator, const struct fault *fault)
{
    const struct roster *roster = &communicator->roster;
    struct fault own;
    fault_format(&own, fault->status, "\"%s\": %s", roster->name, fault->text);
    if (communicator->coordinator_node < roster->placement.node_count &&
        communicator->coordinator_node != roster->self) {
        text_append(own.text, sizeof own.text, "; it had ");
        text_append_ranks(own.text, sizeof own.text,
                          placement_ranks(&roster->placement, communicator->coordinator_node),
                          placement_members(&roster->placement, communicator->coordinator_node));
    }
    list_remove(&communicator->of_uplink);
    communicator->uplink = NULL;
    communicator_fail(communicator, &own, false);
}

static void fault_exited_while_joining(struct fault *fault, const struct roster *roster,
                                       uint32_t member)
{
    fault_format(fault, COLL_ERR_PEER_LOST, "join \"%s\": ", roster->name);
    roster_describe(roster, roster_rank(roster, member), fault->text, sizeof fault->text);
    text_append(fault->text, sizeof fault->text, " exited while it waited");
}

void communicator_remove(struct communicator *communicator, uint32_t member, bool died)
{
    communicator->memberships[member] = NULL;
    communicator->notes.died[member] = died;
    if (!communicator->started) {
        struct fault fault;
        fault_exited_while_joining(&fault, &communicator->roster, member);
        /* Once prepared, only the coordinator decides, so that all nodes start or none does. */
        if (communicator->prepared && communicator->uplink)
            peer_send_failure(&communicator->uplink->peer, communicator->roster.id, &fault);
        else
            communicator_fail(communicator, &fault, true);
    }
    petition_send(communicator->petition);
    team_order_leave(communicator->team, member, died);
}

static void on_opened(void *context)
{
    struct communicator *communicator = context;
    communicator->prepared = true;
    communicator_tell(communicator, PEER_BODY(PREPARED),
                      &(Colld__Peer__Prepared)COLLD__PEER__PREPARED__INIT);
}

static void on_failed(void *context, const struct fault *fault, bool spread)
{
    communicator_fail(context, fault, spread);
}

static void on_stalled(void *context, uint32_t member, uint32_t track, uint64_t timeout_ms)
{
    communicator_stalled(context, member, track, timeout_ms);
}

static void on_departed(void *context, const struct departure *departure)
{
    struct communicator *communicator = context;
    if (departure && communicator->roster.placement.node_count > 1) {
        Colld__Peer__Departure message = COLLD__PEER__DEPARTURE__INIT;
        message.rank = departure->rank;
        message.died = departure->died;
        message.n_tracks = message.n_finished = departure->count;
        message.tracks = departure->tracks;
        message.finished = departure->finished;
        communicator_tell(communicator, PEER_BODY(DEPARTURE), &message);
    }
    if (--communicator->staying)
        return;
    archive_add(communicator);
    communicator_tell(communicator, PEER_BODY(CLOSED),
                      &(Colld__Peer__Closed)COLLD__PEER__CLOSED__INIT);
    list_remove(&communicator->of_uplink);
    list_remove(&communicator->node);
    metrics_retire(communicator);
    traces_retire(communicator);
    communicator->uplink = NULL;
    communicator->closing = true;
    petition_free(communicator->petition);
    communicator->petition = NULL;
    team_order_close(communicator->team);
}

static void on_closed(void *context)
{
    communicator_free(context);
    service_release();
}

static void communicator_start(struct communicator *communicator)
{
    const struct roster *roster = &communicator->roster;
    uint32_t members = roster->board.members;
    if (communicator->started || communicator->fault.status)
        return;
    communicator->started = true;
    petition_note_start(communicator->petition);
    Colld__Joined joined = COLLD__JOINED__INIT;
    joined.communicator = roster->id;
    joined.n_local_ranks = members;
    joined.local_ranks = (uint32_t *)placement_ranks(&roster->placement, roster->self);
    joined.round_bytes = round_bytes(&roster->placement);
    joined.size = roster->placement.size;
    joined.nodes = roster->placement.node_count;
    joined.n_table = SWITCH_COUNT;
    joined.table = (uint64_t *)roster->table.from;
    joined.coordinator = communicator->uplink->coordinator;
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
    for (uint32_t member = 0; member < members; member++)
        if (communicator->memberships[member])
            membership_accept(communicator->memberships[member], &joined,
                              (int[]){communicator->board_fd, roster->doorbell});
    close_fd(&communicator->board_fd);
}

static bool communicator_note_departure(struct communicator *communicator,
                                        const Colld__Peer__Departure *message)
{
    const struct roster *roster = &communicator->roster;
    if (message->rank >= roster->placement.size || roster_is_local(roster, message->rank) ||
        message->n_tracks != message->n_finished)
        return false;
    struct departure *departure = departure_new(message->n_tracks);
    if (!departure) {
        communicator_fail(communicator, &out_of_memory, true);
        return true;
    }
    departure->rank = message->rank;
    departure->died = message->died;
    for (size_t i = 0; i < departure->count; i++) {
        departure->tracks[i] = message->tracks[i];
        departure->finished[i] = message->finished[i];
    }
    team_order_departure(communicator->team, departure);
    return true;
}

bool communicator_receive(struct communicator *communicator, const Colld__Peer__Message *message)
{
    struct fault fault;
    switch (message->body_case) {
    case PEER_BODY(START):
        communicator_start(communicator);
        return true;
    case PEER_BODY(FAILURE):
        fault_from_peer(&fault, message->failure->status, message->failure->text);
        communicator->cancelled = !communicator->started && !communicator->fault.status;
        communicator_fail(communicator, &fault, false);
        return true;
    case PEER_BODY(DEPARTURE):
        return communicator_note_departure(communicator, message->departure);
    case PEER_BODY(CENSUS):
        communicator_answer_census(communicator, message->census);
        return true;
    case PEER_BODY(WARNING):
        log_about(LOG_WARNING,
                  &(struct log_subject){communicator->name, communicator->roster.id,
                                        communicator->user, COLL_OK},
                  "%s", message->warning->text);
        return true;
    case PEER_BODY(QUESTION):
        inquiry_answer(communicator, message->question);
        return true;
    default:
        return false;
    }
}

static coll_status roster_fill(struct roster *roster, const Colld__Peer__Form *form,
                               struct fault *fault)
{
    uint32_t size = (uint32_t)form->n_node_of_rank;
    roster->self = form->self;
    table_complete(&roster->table, form->table, form->n_table);
    table_complete(&roster->table, default_table.from, SWITCH_COUNT);
    roster->nodes = calloc(form->n_nodes, sizeof *roster->nodes);
    roster->cards = calloc(form->n_nodes, sizeof *roster->cards);
    roster->pids = calloc(size, sizeof *roster->pids);
    roster->owners = calloc(form->n_tickets, sizeof *roster->owners);
    if (!roster->nodes || !roster->cards || !roster->pids || !roster->owners ||
        !placement_init(&roster->placement, form->node_of_rank, size))
        return fault_set(fault, COLL_ERR_NO_MEMORY, "colld on node %s is out of memory",
                         service.node);
    if (roster->placement.node_count != form->n_nodes ||
        placement_members(&roster->placement, form->self) != form->n_tickets)
        return fault_set(fault, COLL_ERR_NETWORK, "the coordinator sent an invalid placement");
    memcpy(roster->pids, form->pid_of_rank, size * sizeof *roster->pids);
    for (size_t node = 0; node < form->n_nodes; node++) {
        text_escape(roster->nodes[node].name, SHOWN_NAME_SIZE, form->nodes[node]->name);
        card_from_wire(&roster->cards[node], &form->nodes[node]->card);
    }
    return COLL_OK;
}

static coll_status communicator_seat_members(struct communicator *communicator,
                                             const Colld__Peer__Form *form, struct fault *fault)
{
    struct roster *roster = &communicator->roster;
    for (uint32_t member = 0; member < form->n_tickets; member++) {
        struct membership *membership = communicator->memberships[member] =
            membership_find_ticket(communicator->uplink, form->tickets[member]);
        if (membership && membership->takes_any_rank) {
            membership->rank = roster_rank(roster, member);
            membership->size = roster->placement.size;
        }
        if (!membership || membership->rank != roster_rank(roster, member) ||
            membership->size != roster->placement.size) {
            fault_exited_while_joining(fault, roster, member);
            return fault->status;
        }
        text_escape(roster->name, sizeof roster->name, membership->name);
        memcpy(communicator->name, membership->name, sizeof communicator->name);
        communicator->user = membership->session->user;
        roster->owners[member] = membership->session->id;
        roster->account = membership->session->account;
        roster->flags = membership->flags;
        roster->weight = (uint32_t)max_u64(roster->weight, membership->weight);
    }
    return COLL_OK;
}

static coll_status communicator_open(struct communicator *communicator,
                                     const Colld__Peer__Form *form, struct fault *fault)
{
    static const struct team_listener listener = {on_opened, on_failed, on_stalled, on_departed,
                                                  on_closed};
    struct roster *roster = &communicator->roster;
    uint32_t members = (uint32_t)form->n_tickets, size = (uint32_t)form->n_node_of_rank;
    if (roster_fill(roster, form, fault) || communicator_seat_members(communicator, form, fault) ||
        host_create_file("colld-board", board_bytes(members, size), &communicator->board_fd,
                         fault) ||
        board_map(&roster->board, communicator->board_fd, members, size, fault))
        return fault->status;
    roster->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    communicator->petition = petition_new(communicator, form);
    if (roster->doorbell < 0 || !communicator->petition ||
        !(communicator->team = team_open(roster, &listener, communicator)))
        return fault_set(fault, COLL_ERR_NO_MEMORY,
                         "colld on node %s cannot hold another communicator: %s", service.node,
                         strerror(errno));
    service_hold();
    communicator->staying = members;
    list_append(&communicators, &communicator->node);
    traces_adopt(communicator);
    list_append(&communicator->uplink->communicators, &communicator->of_uplink);
    for (uint32_t member = 0; member < members; member++)
        membership_seat(communicator->memberships[member], communicator, member);
    petition_attach(communicator->petition, communicator->uplink);
    return COLL_OK;
}

static bool form_is_valid(const struct uplink *uplink, const Colld__Peer__Form *form)
{
    for (size_t node = 0; node < form->n_nodes; node++)
        if (form->nodes[node]->card.len > NET_CARD_BYTES)
            return false;
    return uplink_is_ready(uplink) && form->self < form->n_nodes && form->n_tickets &&
           form->n_tickets <= MAX_LOCAL_RANKS && form->n_node_of_rank &&
           form->n_pid_of_rank == form->n_node_of_rank;
}

bool communicator_form(struct uplink *uplink, uint64_t id, const Colld__Peer__Form *form)
{
    if (!form_is_valid(uplink, form))
        return false;
    struct fault fault = out_of_memory;
    struct communicator *communicator =
        calloc(1, sizeof *communicator + form->n_tickets * sizeof(struct membership *));
    if (communicator) {
        communicator->uplink = uplink;
        communicator->roster = (struct roster){.id = id, .weight = 1, .doorbell = -1};
        communicator->board_fd = -1;
        communicator->coordinator_node = form->coordinator;
        if (!communicator_open(communicator, form, &fault))
            return true;
        communicator_free(communicator);
    }
    peer_send_failure(&uplink->peer, id, &fault);
    peer_send(&uplink->peer, id, PEER_BODY(CLOSED),
              &(Colld__Peer__Closed)COLLD__PEER__CLOSED__INIT);
    for (size_t i = 0; i < form->n_tickets; i++) {
        struct membership *membership = membership_find_ticket(uplink, form->tickets[i]);
        if (membership)
            membership_refuse(membership, &fault);
    }
    return true;
}
