/* Reads the board to say who a timed-out call was waiting for. */
#include "base/text.h"
#include "daemon/service/communicator.h"

/* Appends "rank 2 (node a, pid 7) last made allreduce #11 on "train"". */
static void describe_last_call(const struct roster *roster, uint32_t member, char *text,
                               size_t size)
{
    struct record record;
    roster_describe(roster, roster_rank(roster, member), text, size);
    if (desk_last_call(&roster->board.desks[member], COLLECTIVE_TRACK, &record)) {
        text_append(text, size, " last made ");
        roster_describe_call(roster, &record, text, size);
    } else {
        text_append(text, size, " has made no collective call");
    }
}

void communicator_answer_census(struct communicator *communicator, uint64_t turn)
{
    const struct roster *roster = &communicator->roster;
    uint32_t ranks[MAX_LOCAL_RANKS];
    char first[FAULT_TEXT_SIZE] = "";
    Colld__Peer__Absent absent = COLLD__PEER__ABSENT__INIT;
    for (uint32_t member = 0; member < roster->board.members; member++) {
        if (atomic_load(&board_seat(&roster->board, member, COLLECTIVE_TRACK)->turn) >= turn)
            continue;
        if (!absent.n_ranks)
            describe_last_call(roster, member, first, sizeof first);
        ranks[absent.n_ranks++] = roster_rank(roster, member);
    }
    absent.ranks = ranks;
    absent.first = first;
    communicator_tell(communicator, PEER_BODY(ABSENT), &absent);
}

void communicator_stalled(struct communicator *communicator, uint32_t member, uint32_t track,
                          uint64_t timeout_ms)
{
    const struct roster *roster = &communicator->roster;
    track = track < track_count(roster->placement.size) ? track : COLLECTIVE_TRACK;
    uint64_t turn = atomic_load(&board_seat(&roster->board, member, track)->turn);
    struct fault fault = {.status = COLL_ERR_TIMEOUT};
    struct record record = {.turn = turn, .track = track};
    if (track != COLLECTIVE_TRACK || desk_last_call(&roster->board.desks[member], track, &record))
        roster_describe_call(roster, &record, fault.text, sizeof fault.text);
    else
        text_append(fault.text, sizeof fault.text, "a collective on \"%s\"", roster->name);
    text_append(fault.text, sizeof fault.text, " timed out after %llu ms",
                (unsigned long long)timeout_ms);

    if (track == COLLECTIVE_TRACK) {
        Colld__Peer__Stalled stalled = COLLD__PEER__STALLED__INIT;
        stalled.turn = turn;
        stalled.text = fault.text;
        communicator_tell(communicator, PEER_BODY(STALLED), &stalled);
        return;
    }
    text_append(fault.text, sizeof fault.text, ": rank %u waited in vain for ",
                roster_rank(roster, member));
    roster_describe(roster, track_peer(track), fault.text, sizeof fault.text);
    communicator_fail(communicator, &fault, true);
}
