/*
 * Calls that wait too long. A client whose call waits takes the daemon's pulse twice a second, and
 * only then does the daemon look at the board, so it needs no timer of its own. Both the warning
 * and the time-out go to the coordinator, which takes a census of who is late.
 */
#include "base/text.h"
#include "daemon/core/log.h"
#include "daemon/ras/inspection.h"
#include "daemon/telemetry/status.h"

#define LATEST_WARNING_MS 30000
#define WARNING_FRACTION 4 /* of the communicator's time-out */
#define LOOK_INTERVAL (100 * MILLISECOND)

/* Appends "rank 2 (node a, pid 7) is stopped", if it is. */
static bool describe_halt(const struct roster *roster, uint32_t rank, char *text, size_t size)
{
    const char *state = process_state(roster->pids[rank]);
    if (!state || (strcmp(state, "stopped") != 0 && strcmp(state, "traced") != 0))
        return false;
    roster_describe(roster, rank, text, size);
    text_append(text, size, " is stopped");
    return true;
}

/* Appends "rank 2 (node a, pid 7) last made allreduce #11 on "train"". */
static void describe_last_call(const struct roster *roster, uint32_t member, char *text,
                               size_t size)
{
    struct record record;
    if (describe_halt(roster, roster_rank(roster, member), text, size))
        text_append(text, size, ", and");
    else
        roster_describe(roster, roster_rank(roster, member), text, size);
    if (desk_last_call(&roster->board.desks[member], ANY_TRACK, &record)) {
        text_append(text, size, " last made ");
        roster_describe_call(roster, &record, text, size);
    } else {
        text_append(text, size, " has made no call");
    }
}

void communicator_answer_census(struct communicator *communicator,
                                const Colld__Peer__Census *census)
{
    const struct roster *roster = &communicator->roster;
    uint32_t ranks[MAX_LOCAL_RANKS];
    char first[FAULT_TEXT_SIZE] = "", stopped[FAULT_TEXT_SIZE] = "";
    Colld__Peer__Absent absent = COLLD__PEER__ABSENT__INIT;
    for (uint32_t member = 0; member < roster->board.members; member++) {
        uint32_t rank = roster_rank(roster, member);
        if (census->track >= track_count(roster->placement.size) ||
            (census->track != COLLECTIVE_TRACK && rank != census->rank))
            continue;
        if (atomic_load(&board_seat(&roster->board, member, census->track)->turn) >= census->turn) {
            if (!*stopped)
                describe_halt(roster, rank, stopped, sizeof stopped);
            continue;
        }
        if (!absent.n_ranks)
            describe_last_call(roster, member, first, sizeof first);
        ranks[absent.n_ranks++] = rank;
    }
    absent.ranks = ranks;
    absent.first = first;
    absent.stopped = stopped;
    absent.number = census->number;
    communicator_tell(communicator, PEER_BODY(ABSENT), &absent);
}

static void stall_report(struct communicator *communicator, uint32_t member, uint32_t track,
                         uint64_t waited_ms, bool warning)
{
    const struct roster *roster = &communicator->roster;
    uint64_t turn = atomic_load(&board_seat(&roster->board, member, track)->turn);
    char text[FAULT_TEXT_SIZE] = "";
    struct record record = {.turn = turn, .track = track};
    if (track != COLLECTIVE_TRACK)
        text_append(text, sizeof text, "rank %u's ", roster_rank(roster, member));
    if (track != COLLECTIVE_TRACK || desk_last_call(&roster->board.desks[member], track, &record))
        roster_describe_call(roster, &record, text, sizeof text);
    else
        text_append(text, sizeof text, "a collective on \"%s\"", roster->name);
    text_append(text, sizeof text, " %s %llu ms", warning ? "has stalled for" : "timed out after",
                (unsigned long long)waited_ms);

    Colld__Peer__Stalled stalled = COLLD__PEER__STALLED__INIT;
    stalled.turn = turn;
    stalled.text = text;
    stalled.warning = warning;
    if (track != COLLECTIVE_TRACK) {
        stalled.rank = track_peer(track);
        stalled.track = track_opposite(track, roster_rank(roster, member));
    }
    communicator_tell(communicator, PEER_BODY(STALLED), &stalled);
}

void communicator_stalled(struct communicator *communicator, uint32_t member, uint32_t track,
                          uint64_t timeout_ms)
{
    bool valid = track < track_count(communicator->roster.placement.size);
    stall_report(communicator, member, valid ? track : COLLECTIVE_TRACK, timeout_ms, false);
}

/* A collective if there is one; else the call already noted, or the latest transfer under way. */
static uint32_t membership_waiting_track(const struct membership *membership)
{
    const struct board *board = &membership->communicator->roster.board;
    const struct member_notes *notes = &membership->notes;
    uint32_t member = membership->member;
    if (board_turn_under_way(board, member, COLLECTIVE_TRACK))
        return COLLECTIVE_TRACK;
    if (notes->turn && board_turn_under_way(board, member, notes->track) == notes->turn)
        return notes->track;
    const struct desk *desk = &board->desks[member];
    uint64_t calls = atomic_load(&desk->calls);
    for (uint64_t back = 1; back <= min_u64(calls, BOARD_HISTORY); back++) {
        uint32_t track =
            *(const volatile uint32_t *)&desk->history[(calls - back) % BOARD_HISTORY].track;
        if (track < track_count(board->size) && board_turn_under_way(board, member, track))
            return track;
    }
    return COLLECTIVE_TRACK;
}

/* Holds once for each wait. */
static bool membership_is_overdue(struct membership *membership, uint64_t waited_ms)
{
    if (membership->notes.logged || !waited_ms ||
        waited_ms < min_u64(membership->timeout_ms / WARNING_FRACTION, LATEST_WARNING_MS))
        return false;
    membership->notes.logged = true;
    return true;
}

/* A spare may wait for as long as it likes. */
static void membership_look_at_join(struct membership *membership, uint64_t now)
{
    struct member_notes *notes = &membership->notes;
    notes->since = notes->since ? notes->since : now;
    uint64_t waited_ms = (now - notes->since) / MILLISECOND;
    if (!membership->spare && membership_is_overdue(membership, waited_ms))
        log_line(LOG_WARNING,
                 "%s \"%s\" has stalled for %llu ms on rank %u: see `colld-ctl doctor`",
                 membership->predecessor ? "shrink of" : "join", membership->name,
                 (unsigned long long)waited_ms, membership->rank);
}

static void membership_look(struct membership *membership, uint64_t now)
{
    struct member_notes *notes = &membership->notes;
    struct communicator *communicator = membership->communicator;
    uint32_t track = membership_waiting_track(membership);
    uint64_t turn = board_turn_under_way(&communicator->roster.board, membership->member, track);
    if (track != notes->track || turn != notes->turn) {
        notes->track = track;
        notes->turn = turn;
        notes->since = now;
        notes->logged = false;
    }
    uint64_t waited_ms = (now - notes->since) / MILLISECOND;
    if (turn && membership_is_overdue(membership, waited_ms))
        stall_report(communicator, membership->member, track, waited_ms, true);
}

void stall_take_pulse(struct session *session, uint64_t ask, UNUSED const char *argument)
{
    uint64_t now = clock_now();
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        if (now - membership->notes.looked < LOOK_INTERVAL)
            continue;
        membership->notes.looked = now;
        if (!membership->joined)
            membership_look_at_join(membership, now);
        else if (!membership->communicator->fault.status)
            membership_look(membership, now);
    }
    status_reply(session, ask, json_object());
}
