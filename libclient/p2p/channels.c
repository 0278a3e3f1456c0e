#include "libclient/p2p/channels.h"

/* Enough to fill the links between GPUs, and leave most of each GPU to the application. */
#define MOST_CHANNELS_OF_A_LONE_RANK 64

/*
 * Device plans wait for each other, so they must not keep each other off a GPU. A process may have
 * as many calls under way as it has queues, and each may still lack one rank's blocks. Those may be
 * queued behind a kernel that needs whole processors, so a call that lacks them leaves some empty.
 */
static uint64_t member_channels(const struct peer_info *member, uint64_t sharers)
{
    uint64_t room = (uint64_t)member->processors * DEVICE_PLAN_BLOCKS_PER_PROCESSOR;
    uint64_t most_taken = (uint64_t)member->processors * 3 / 4;
    if (sharers == 1)
        return min_u64(min_u64(room / member->queues, most_taken), MOST_CHANNELS_OF_A_LONE_RANK);
    return min_u64((room - 1) / member->queues, most_taken) / (sharers - 1);
}

void channels_find(const struct shm *shm, struct p2p_buffer *terms)
{
    uint64_t channels = P2P_BUFFER_MOST_CHANNELS, waiting = channels;
    for (uint32_t i = 0; i < shm->members; i++) {
        const struct peer_info *member = &shm->rank_blocks[i].peer_info;
        if (!member->processors || !member->queues)
            return;
        uint64_t sharers = 1;
        for (uint32_t j = 0; j < shm->members; j++)
            sharers += j != i && members_share_gpu(member, &shm->rank_blocks[j].peer_info);
        channels = min_u64(channels, member_channels(member, sharers));
        waiting = min_u64(waiting, member->processors / (2 * sharers * member->queues));
        terms->one_gpu = sharers == shm->members;
    }
    terms->channels = (uint32_t)channels;
    terms->waiting_channels = (uint32_t)max_u64(waiting, 1);
}
