/* How many channels (thread blocks) a communicator's device plans may have. */
#pragma once

#include "libclient/p2p/p2p_buffer.h"

static inline bool members_share_gpu(const struct peer_info *a, const struct peer_info *b)
{
    return !memcmp(a->uuid, b->uuid, sizeof a->uuid);
}

/* From the members' peer info, so all agree. Sets none if a GPU cannot run device plans. */
void channels_find(const struct shm *shm, struct p2p_buffer *terms);
