/*
 * A net queue is how a rank hands chunks to the daemon, which carries them to other nodes. The
 * daemon sees bytes, not collectives. Each member of a communicator that spans nodes has two queues
 * in the shm segment: one for its host threads, and one for its kernels.
 *
 * Chunks lie in *pools*: memory that the daemon owns and has registered with the NICs. A rank asks
 * for its pools over the socket, and they last until its node's last rank leaves. A send meets the
 * receive that has the same two ranks, NET_TRANSFER flag, seq, round and tag, whichever is posted
 * first. If their signatures or sizes differ, neither completes, and the communicator fails with a
 * mismatch. No command ever completes with an error: after a failure the rank just stops waiting.
 *
 * This header includes no other, since GPU compilers get no system headers.
 */
#pragma once

#define NET_QUEUE_COMMANDS 512
#define NET_QUEUE_STRIDE 65536         /* bytes between queues; a multiple of every page size */
#define NET_POOLS 32                   /* of one member */
#define NET_MAX_CHUNK_BYTES (1U << 26) /* of one command */
#define NET_MAX_PENDING 262144         /* commands of one queue that have not completed */

enum net_command_flag {
    NET_RECEIVE = 1 << 0,
    NET_TRANSFER = 1 << 1, /* of a send or a receive call; else of a collective */
    /*
     * The chunk is in a host pool and latency matters, so it may travel before its receive is
     * posted. Both ends of a matching call set it alike.
     */
    NET_MAY_BE_EAGER = 1 << 2,
    /* The rank posts and reads the call's rounds one by one. It sets how eager ones are spread. */
    NET_IN_SERIES = 1 << 3,
};

struct net_command {
    _Alignas(64) __UINT64_TYPE__ signature[3]; /* a struct signature */
    __UINT64_TYPE__ seq;                       /* of the call, on its op queue */
    __UINT32_TYPE__ round, tag;
    __UINT32_TYPE__ offset, bytes; /* in the pool; there may be no bytes */
    /*
     * The offset of a 32-bit word in a host pool. The daemon adds 1 to it once the chunk has
     * arrived and is visible to the rank, or once a send's memory may be reused.
     */
    __UINT32_TYPE__ counter;
    __UINT8_TYPE__ pool, counter_pool;
    __UINT16_TYPE__ peer; /* a rank on another node */
    __UINT32_TYPE__ flags;
    /* Written last. Command n, from 0, lies in entry n % NET_QUEUE_COMMANDS and has n + 1 here. */
    __UINT32_TYPE__ number;
};

struct net_queue {
    /* By the daemon. */
    _Alignas(128) __UINT32_TYPE__ accepted; /* commands that it has copied out */
    _Alignas(128) __UINT32_TYPE__ asleep;   /* so ring the net doorbell after a write here */

    /* By the rank, while kernels may post. Those cannot ring, so the daemon polls. */
    _Alignas(128) __UINT32_TYPE__ wants_polling;

    _Alignas(128) struct net_command commands[NET_QUEUE_COMMANDS];
};

enum net_queue_kind { NET_QUEUE_HOST, NET_QUEUE_KERNELS, NET_QUEUE_KINDS };
