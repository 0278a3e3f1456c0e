/* A team's life: the control loop's orders, failure, and what the control loop is told. */
#include "base/text.h"
#include "daemon/engine/internal.h"

#include <stdarg.h>
#include <stdio.h>

#define TEAM_OF(message, name) CONTAINER_OF(message, struct team, name)

/* --- On the control loop --- */

static void tell_opened(struct message *message)
{
    struct team *team = TEAM_OF(message, opened);
    team->listener->opened(team->context);
}

static void tell_failed(struct message *message)
{
    struct team *team = TEAM_OF(message, has_failed);
    if (!team->failure_ordered) {
        team->failure_ordered = true;
        team->listener->failed(team->context, &team->fault, !team->failure_is_local);
    }
}

static void tell_stalled(struct message *message)
{
    struct team *team = TEAM_OF(message, has_stalled);
    team->listener->stalled(team->context, team->stall.member, team->stall.track,
                            team->stall.timeout_ms);
}

static void tell_departed(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, departed);
    member->team->listener->departed(member->team->context, member->departure);
}

static void tell_closed(struct message *message)
{
    struct team *team = TEAM_OF(message, closed);
    for (uint32_t rank = 0; team->departures && rank < team->board->size; rank++)
        free(team->departures[rank]);
    free(team->departures);
    team->listener->closed(team->context);
    free(team);
}

/* --- On the engine --- */

void team_fail(struct team *team, const struct fault *fault)
{
    if (team->failed)
        return;
    team->failed = true;
    team->fault = *fault;
    struct board_header *header = team->board->header;
    atomic_store(&header->halted, 1);
    memcpy(header->text, fault->text, strlen(fault->text) + 1);
    atomic_store(&header->status, fault->status);
    board_wake(team->board, EVERY_MEMBER);
    net_channel_close(team->channel);
    team->channel = NULL;
    engine_wake(team);
    engine_tell_control(&team->has_failed, tell_failed);
}

void team_fail_with(struct team *team, coll_status status, const char *format, ...)
{
    struct fault fault = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.text, sizeof fault.text, format, arguments);
    va_end(arguments);
    team_fail(team, &fault);
}

void team_stall(struct team *team, const struct call *call)
{
    if (team->stalled)
        return;
    team->stalled = true;
    team->stall.member = call->member->index;
    team->stall.track = call->request.track;
    team->stall.timeout_ms = call->request.timeout_ms;
    engine_tell_control(&team->has_stalled, tell_stalled);
}

static enum progress team_wind_down(struct team *team)
{
    list_for_each(struct track, track, &team->tracks, in_team)
        if (track_is_quiet(track))
            track_free(track);
    if ((team->failed && !team_release_streams(team)) || !list_empty(&team->tracks))
        return PROGRESS_NONE;
    for (uint32_t member = 0; member < team->member_count; member++)
        member_clear(&team->members[member]);
    if (!team->closing)
        return PROGRESS_NONE;
    engine_unwatch(team);
    engine_tell_control(&team->closed, tell_closed);
    return PROGRESS_CLOSED;
}

enum progress team_progress(struct team *team)
{
    team->polling = team->arriving = false;
    if (team->failed || team->closing)
        return team_wind_down(team);
    bool moved = false;
    for (uint32_t member = 0; member < team->member_count; member++)
        moved |= member_progress(&team->members[member]);
    list_for_each(struct track, track, &team->active_tracks, in_active)
        moved |= !team->failed && !team->arriving && track_progress(track);
    /* The first track may have used up the allowance, so another comes first next time. */
    if (team->allowance <= 0 && !list_empty(&team->active_tracks)) {
        struct list *first = team->active_tracks.next;
        list_remove(first);
        list_append(&team->active_tracks, first);
    }
    if (team->dead)
        team_check_dead(team);
    return moved || team->failed ? PROGRESS_SOME : PROGRESS_NONE;
}

static void link_lost(void *context, uint32_t node, const char *why)
{
    struct team *team = context;
    const struct roster *roster = team->roster;
    char ranks[128] = "";
    text_append_ranks(ranks, sizeof ranks, placement_ranks(&roster->placement, node),
                      placement_members(&roster->placement, node));
    team_fail_with(team, COLL_ERR_PEER_LOST, "\"%s\": lost the link to node %s, with %s: %s",
                   roster->name, roster->nodes[node].name, ranks, why);
}

/* If a node's card was the trouble, names both nodes: the net cannot, and all nodes hear this. */
static const struct fault *misfit_name(const struct roster *roster, struct fault *fault)
{
    char other[2 * SHOWN_NAME_SIZE], self[2 * SHOWN_NAME_SIZE];
    snprintf(self, sizeof self, "node %s", roster->nodes[roster->self].name);
    for (uint32_t node = 0; node < roster->placement.node_count; node++) {
        snprintf(other, sizeof other, "node %s", roster->nodes[node].name);
        if (node != roster->self &&
            net_card_check(engine_net(), &roster->cards[node], other, self, fault))
            break;
    }
    return fault;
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

static bool team_link(struct team *team, struct fault *fault)
{
    const struct roster *roster = team->roster;
    if (net_channel_open(engine_net(), roster->id, roster->cards, roster->placement.node_count,
                         roster->self, link_lost, team, &team->channel, fault))
        return false;
    team->crowd_eager_bytes =
        net_channel_expect_crowd(team->channel, most_pairs(&roster->placement));
    return true;
}

static void run_open(struct message *message)
{
    struct team *team = TEAM_OF(message, open);
    const struct roster *roster = team->roster;
    struct fault fault;
    if (!engine_watch(team))
        team_fail_with(team, COLL_ERR_NO_MEMORY, "colld cannot watch another communicator");
    else if (roster->placement.node_count > 1 && !team_link(team, &fault))
        team_fail(team, misfit_name(roster, &fault));
    else
        engine_tell_control(&team->opened, tell_opened);
}

static void run_submit(struct message *message)
{
    struct call *call = CONTAINER_OF(message, struct call, message);
    engine_wake(call->member->team);
    member_intake(call->member, call);
}

static void run_leave(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, leave);
    engine_wake(member->team);
    member_depart(member);
    engine_tell_control(&member->departed, tell_departed);
}

static void run_fail(struct message *message)
{
    struct team *team = TEAM_OF(message, fail);
    team_fail(team, &team->ordered_fault);
}

static void run_close(struct message *message)
{
    struct team *team = TEAM_OF(message, close);
    team->closing = true;
    net_channel_close(team->channel);
    team->channel = NULL;
    engine_wake(team);
}

/* An order of which there can be many. */
struct order {
    struct message message;
    struct team *team;
    struct departure *departure;
    uint32_t member, gate;
};

static void run_order(struct message *message)
{
    CLEANUP(free_pointer) struct order *order = CONTAINER_OF(message, struct order, message);
    engine_wake(order->team);
    if (order->departure)
        team_note_departure(order->team, order->departure);
    else
        member_forget(&order->team->members[order->member], order->gate);
}

/* --- Orders --- */

struct team *team_open(const struct roster *roster, const struct team_listener *listener,
                       void *context)
{
    uint32_t count = roster->board.members;
    struct team *team = calloc(1, sizeof *team + count * sizeof *team->members);
    if (!team)
        return NULL;
    team->roster = roster;
    team->board = &roster->board;
    team->listener = listener;
    team->context = context;
    team->member_count = count;
    team->board->header->bell = COUNTER_START;
    list_init(&team->tracks);
    list_init(&team->active_tracks);
    for (uint32_t index = 0; index < count; index++) {
        struct member *member = &team->members[index];
        member->team = team;
        member->index = index;
        member->rank = roster_rank(roster, index);
        member->desk = &roster->board.desks[index];
        member->desk->submitted = member->desk->accepted = member->accepted = COUNTER_START;
        list_init(&member->watches);
        list_init(&member->spare_calls);
    }
    engine_post(&team->open, run_open);
    return team;
}

void team_order_failure(struct team *team, const struct fault *fault)
{
    if (team->failure_ordered)
        return;
    team->failure_ordered = true;
    team->ordered_fault = *fault;
    engine_post(&team->fail, run_fail);
}

/* For an order that could not be given. */
static void team_refuse(struct team *team, const struct fault *fault)
{
    bool first = !team->failure_ordered;
    team_order_failure(team, fault);
    if (first)
        team->listener->failed(team->context, fault, true);
}

void team_order_submit(struct team *team, uint32_t member, const Colld__Submit *submit)
{
    struct fault fault;
    struct call *call = call_decode(&team->members[member], submit, &fault);
    if (call)
        engine_post(&call->message, run_submit);
    else
        team_refuse(team, &fault);
}

static void team_order(struct order order)
{
    struct order *copy = malloc(sizeof *copy);
    if (!copy) {
        free(order.departure);
        team_refuse(order.team, &(struct fault){COLL_ERR_NO_MEMORY, "colld is out of memory"});
        return;
    }
    *copy = order;
    engine_post(&copy->message, run_order);
}

void team_order_forget(struct team *team, uint32_t member, uint32_t gate)
{
    team_order((struct order){.team = team, .member = member, .gate = gate});
}

void team_order_departure(struct team *team, struct departure *departure)
{
    team_order((struct order){.team = team, .departure = departure});
}

void team_order_leave(struct team *team, uint32_t member, bool died)
{
    team->members[member].died = died;
    engine_post(&team->members[member].leave, run_leave);
}

bool team_first_timeout(struct team *team, uint32_t member)
{
    bool first = !team->members[member].timed_out;
    team->members[member].timed_out = true;
    return first;
}

void team_order_close(struct team *team)
{
    engine_post(&team->close, run_close);
}
