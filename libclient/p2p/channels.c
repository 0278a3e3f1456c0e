#include "libclient/p2p/channels.h"

/* Enough to fill the links between GPUs, and leave most of each GPU to the application. */
#define MOST_CHANNELS_OF_A_LONE_RANK 64

/*
 * Scripts wait for each other, so they must not keep each other off a GPU. A process may have as
 * many calls under way as it has queues, and each may still lack one rank's blocks. Those may be
 * queued behind a kernel that needs whole processors, so a call that lacks them leaves some empty.
 */
static uint64_t member_channels(const struct introduction *member, uint64_t sharers)
{
    uint64_t room = (uint64_t)member->processors * SCRIPT_BLOCKS_PER_PROCESSOR;
    uint64_t most_taken = (uint64_t)member->processors * 3 / 4;
    if (sharers == 1)
        return min_u64(min_u64(room / member->queues, most_taken), MOST_CHANNELS_OF_A_LONE_RANK);
    return min_u64((room - 1) / member->queues, most_taken) / (sharers - 1);
}

void channels_find(const struct board *board, struct window *terms)
{
    uint64_t channels = WINDOW_MOST_CHANNELS, waiting = channels;
    for (uint32_t i = 0; i < board->members; i++) {
        const struct introduction *member = &board->desks[i].introduction;
        if (!member->processors || !member->queues)
            return;
        uint64_t sharers = 1;
        for (uint32_t j = 0; j < board->members; j++)
            sharers += j != i && members_share_gpu(member, &board->desks[j].introduction);
        channels = min_u64(channels, member_channels(member, sharers));
        waiting = min_u64(waiting, member->processors / (2 * sharers * member->queues));
        terms->one_gpu = sharers == board->members;
    }
    terms->channels = (uint32_t)channels;
    terms->waiting_channels = (uint32_t)max_u64(waiting, 1);
}
