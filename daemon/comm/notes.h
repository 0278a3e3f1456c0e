/*
 * What the control loop records about ranks and communicators, beyond the shm segment, in order to
 * explain a stall. The notes live inside their membership or communicator, and start as zeros.
 */
#pragma once

#include "proto/recorder.h"

/* Of a membership. */
struct member_notes {
    /* The call that its client was last seen to wait in. */
    uint32_t op_queue;
    uint64_t seq, since;
    bool logged;
    uint64_t looked; /* when the daemon last looked */

    uint64_t samples, samples_in_call;
};

/* Of a communicator. */
struct communicator_notes {
    uint64_t sample_until;
    uint64_t question; /* the last RAS query that it was described for */
    bool died[MAX_LOCAL_RANKS];
};
