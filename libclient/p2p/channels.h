/* How many blocks a communicator's scripts may have. */
#pragma once

#include "libclient/p2p/p2p_buffer.h"

static inline bool members_share_gpu(const struct introduction *a, const struct introduction *b)
{
    return !memcmp(a->uuid, b->uuid, sizeof a->uuid);
}

/* From the members' introductions, so all find the same. Sets none if a GPU cannot run scripts. */
void channels_find(const struct board *board, struct window *terms);
