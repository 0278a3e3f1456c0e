/* What the daemon notes down, beside the board, to explain a stall. All of it starts as zero. */
#pragma once

#include "proto/shm.h"

/* Of a membership. */
struct member_notes {
    /* The call that its client was last seen to wait in. */
    uint32_t track;
    uint64_t turn, since;
    bool logged;
    uint64_t looked; /* when */

    uint64_t samples, samples_in_call;
};

/* Of a communicator. */
struct communicator_notes {
    uint64_t sample_until;
    uint64_t question; /* the last that it was described for */
    bool died[MAX_LOCAL_RANKS];
};

/* The turn of the call that the member has started on the track and not finished, or 0. */
static inline uint64_t board_turn_under_way(const struct board *board, uint32_t member,
                                            uint32_t track)
{
    const struct seat *seat = board_seat(board, member, track);
    return atomic_load(&seat->taken) ? atomic_load(&seat->turn) : 0;
}
