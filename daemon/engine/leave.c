/*
 * Ranks that leave or die. Either way, calls that the rank had finished still complete elsewhere,
 * and a call that needs more of it fails at once. A death also fails the communicator unasked, as
 * soon as those finished calls are through.
 */
#include "base/text.h"
#include "daemon/engine/internal.h"

#define LAST_CALLS_GRACE (1 * SECOND)

struct departure *departure_new(size_t count)
{
    struct departure *departure =
        calloc(1, sizeof *departure + count * (sizeof(uint64_t) + sizeof(uint32_t)));
    if (departure) {
        departure->count = count;
        departure->finished = (void *)(departure + 1);
        departure->tracks = (void *)(departure->finished + count);
    }
    return departure;
}

static uint64_t departure_finished(const struct departure *departure, uint32_t track)
{
    for (size_t i = 0; i < departure->count; i++)
        if (departure->tracks[i] == track)
            return departure->finished[i];
    return 0;
}

static uint64_t seat_finished(const struct seat *seat)
{
    uint64_t turn = atomic_load(&seat->turn);
    return turn - (turn && atomic_load(&seat->taken));
}

static void team_fail_for(struct team *team, const struct departure *departure, char *text,
                          size_t size)
{
    text_append(text, size, ": ");
    roster_describe(team->roster, departure->rank, text, size);
    team_fail_with(team, COLL_ERR_PEER_LOST, "%s %s", text,
                   departure->died ? "exited or was killed without leaving"
                                   : "has left the communicator");
}

static void team_fail_without_call(struct team *team, const struct departure *departure)
{
    char text[FAULT_TEXT_SIZE] = "";
    text_append(text, sizeof text, "\"%s\"", team->roster->name);
    team_fail_for(team, departure, text, sizeof text);
}

void chair_check_departures(const struct chair *chair)
{
    struct team *team = chair->member->team;
    const struct departure *departure = team->first_gone;
    uint32_t theirs = COLLECTIVE_TRACK;
    if (chair->number != COLLECTIVE_TRACK) {
        departure = team->departures[track_peer(chair->number)];
        theirs = track_opposite(chair->number, chair->member->rank);
    }
    if (!departure || chair->current->turn <= departure_finished(departure, theirs))
        return;
    char text[FAULT_TEXT_SIZE] = "";
    call_describe(chair->current, text, sizeof text);
    team_fail_for(team, departure, text, sizeof text);
}

static bool member_has_caught_up(const struct member *member, const struct departure *departure)
{
    for (size_t i = 0; !member->gone && i < departure->count; i++) {
        uint32_t track = departure->tracks[i];
        if (track != COLLECTIVE_TRACK && track_peer(track) != member->rank)
            continue;
        uint32_t own = track == COLLECTIVE_TRACK ? track : track_opposite(track, departure->rank);
        if (seat_finished(board_seat(member->team->board, member->index, own)) <
            departure->finished[i])
            return false;
    }
    return true;
}

void team_check_dead(struct team *team)
{
    bool caught_up = true;
    for (uint32_t member = 0; caught_up && member < team->member_count; member++)
        caught_up = member_has_caught_up(&team->members[member], team->dead);
    if (!team->failed && (caught_up || clock_now() > team->fail_by)) {
        team->failure_is_local = true;
        team_fail_without_call(team, team->dead);
    }
    team->polling = true;
}

void team_note_departure(struct team *team, struct departure *departure)
{
    if (!team->departures)
        team->departures = calloc(team->board->size, sizeof(struct departure *));
    if (!team->departures || team->departures[departure->rank]) {
        team_fail_without_call(team, departure);
        free(departure);
        return;
    }
    team->departures[departure->rank] = departure;
    if (!team->first_gone || departure_finished(departure, COLLECTIVE_TRACK) <
                                 departure_finished(team->first_gone, COLLECTIVE_TRACK))
        team->first_gone = departure;
    if (departure->died && !team->dead) {
        team->dead = departure;
        team->fail_by = clock_now() + LAST_CALLS_GRACE;
    }
}

static struct departure *member_count_calls(const struct member *member)
{
    const struct board *board = member->team->board;
    size_t used = 0;
    for (uint32_t track = 0; track < track_count(board->size); track++)
        used += seat_finished(board_seat(board, member->index, track)) > 0;
    struct departure *departure = departure_new(used);
    if (!departure)
        return NULL;
    departure->count = 0;
    for (uint32_t track = 0; track < track_count(board->size) && departure->count < used; track++) {
        uint64_t finished = seat_finished(board_seat(board, member->index, track));
        departure->tracks[departure->count] = track;
        departure->finished[departure->count] = finished;
        departure->count += finished > 0;
    }
    return departure;
}

void member_depart(struct member *member)
{
    struct team *team = member->team;
    team_progress(team); /* Its stream may have just passed its last gate. */
    member->gone = true;
    atomic_store(&member->desk->left, 1);
    board_wake(team->board, EVERY_MEMBER);

    struct departure *departure = team->failed ? NULL : member_count_calls(member);
    struct departure brief = {.rank = member->rank, .died = member->died};
    if (!departure) {
        team_fail_without_call(team, &brief);
        return;
    }
    departure->rank = brief.rank;
    departure->died = brief.died;
    team_note_departure(team, departure);
    if (!team->failed)
        member->departure = departure;
}
