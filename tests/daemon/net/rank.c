/*
 * A rank that drives its net queue by hand, through real daemons. Each sends a chunk to the rank
 * half the job away, and checks the one that it gets. Then, by its argument:
 *
 *     leave      the first half sends another and leaves at once; the second receives it late
 *     gpu        they exchange one more between GPU pools, or print why they have none
 *     mismatch   the two halves post different calls, and print the verdict
 */
#include "libclient/comm/pool.h"

#include <stdio.h>
#include <sys/eventfd.h>

#define CHUNK_BYTES (300 * KIB)
#define TIMEOUT (20 * SECOND)

static coll_comm *comm;
static struct allocation memory; /* the counter, the chunk to send, and the one to receive */
static uint8_t pool, data_pool;
static uint32_t posted;

static void require(bool condition, const char *why)
{
    if (condition)
        return;
    printf("%s\n", why);
    exit(EXIT_FAILURE);
}

static uint32_t partner(void)
{
    return (comm->rank + comm->size / 2) % comm->size;
}

static void post(uint64_t seq, uint32_t flags, uint32_t bytes, uint64_t count)
{
    struct net_queue *queue = shm_net_queue(&comm->shm, comm->member, NET_QUEUE_HOST);
    struct net_command *entry = &queue->commands[posted];
    struct signature signature = {
        .count = count, .collective = COLLECTIVE_ALLGATHER, .dtype = COLL_UINT8};
    *entry = (struct net_command){.seq = seq,
                                  .offset = (flags & NET_RECEIVE ? 2 : 1) * CHUNK_BYTES,
                                  .bytes = bytes,
                                  .pool = data_pool,
                                  .counter_pool = pool,
                                  .peer = (uint16_t)partner(),
                                  .flags = flags};
    memcpy(entry->signature, &signature, sizeof signature);
    __atomic_store_n(&entry->number, ++posted, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&queue->asleep, __ATOMIC_SEQ_CST))
        eventfd_write(comm->net_doorbell, 1);
}

/* It sleeps at once, so the daemon must wake it. */
static void await_all(void)
{
    uint64_t deadline = clock_now() + TIMEOUT;
    for (;;) {
        uint32_t seen = shm_prepare_sleep(&comm->shm, comm->member);
        require(clock_now() < deadline, "it was not woken");
        if (*(_Atomic uint32_t *)memory.base == posted || comm->shm.header->status)
            return;
        shm_sleep(&comm->shm, comm->member, seen, deadline);
    }
}

static void expect_received(uint32_t bytes)
{
    await_all();
    for (size_t i = 0; i < bytes; i++)
        require(memory.base[2 * CHUNK_BYTES + i] == (char)(i + partner()), "a byte is wrong");
    memset(memory.base + 2 * CHUNK_BYTES, 0, bytes);
}

static void add_pools(coll_client *client, uint8_t count)
{
    struct error err;
    require(!allocation_create(client, NULL, 3 * CHUNK_BYTES, &memory, &err), err.text);
    require(pool_add(comm, &(struct allocation){.region = memory.region + 1}, &pool, &err) ==
                COLL_ERR_INVALID,
            "it could add another's memory");
    for (uint8_t i = 0; i < count; i++)
        require(!pool_add(comm, &memory, &pool, &err) && pool == i, err.text);
    require(count < NET_POOLS || pool_add(comm, &memory, &pool, &err) == COLL_ERR_LIMIT,
            "it could add too many pools");
    data_pool = pool;
}

static void copy_chunk(void *to, const void *from)
{
    const struct client_device *device = comm->device;
    DEVICE_GUARD(guard, device);
    require(!device->driver->stream_copy(device->stream, to, from, CHUNK_BYTES) &&
                !device->driver->stream_synchronize(device->stream),
            "a copy failed");
}

static void exchange_between_gpus(void)
{
    struct gpu_pool on_gpu;
    struct error err;
    if (pool_add_gpu(comm, 3 * CHUNK_BYTES, &on_gpu, &err)) {
        printf("staged: %s\n", err.text);
    } else {
        puts("direct");
        data_pool = on_gpu.index;
        copy_chunk((char *)on_gpu.base + CHUNK_BYTES, memory.base + CHUNK_BYTES);
    }
    post(9, NET_RECEIVE, CHUNK_BYTES, 1);
    post(9, 0, CHUNK_BYTES, 1);
    await_all();
    if (on_gpu.base)
        copy_chunk(memory.base + 2 * CHUNK_BYTES, (char *)on_gpu.base + 2 * CHUNK_BYTES);
    expect_received(CHUNK_BYTES);
    pool_close_gpu(comm, &on_gpu);
    data_pool = pool;
}

int main(int argc, char **argv)
{
    coll_client *client = NULL;
    bool on_gpu = argc == 2 && !strcmp(argv[1], "gpu");
    coll_comm_options options = {
        .size = sizeof options, .flags = COLL_ON_DEVICE, .device = on_gpu ? 0 : COLL_HOST};
    require(argc == 2 && !coll_connect(NULL, &client) &&
                !coll_comm_join_env(client, NULL, &options, &comm),
            coll_last_error());
    require(comm->placement.node_of[partner()] != comm->placement.node_of[comm->rank],
            "its partner is on this node");
    add_pools(client, on_gpu ? 1 : NET_POOLS);
    for (size_t i = 0; i < CHUNK_BYTES; i++)
        memory.base[CHUNK_BYTES + i] = (char)(i + comm->rank);
    post(1, NET_RECEIVE, CHUNK_BYTES, 1);
    post(1, 0, CHUNK_BYTES, 1);
    expect_received(CHUNK_BYTES);

    if (on_gpu)
        exchange_between_gpus();

    bool sends = comm->rank < partner(), differs = !strcmp(argv[1], "mismatch");
    if (!sends && !differs)
        usleep(200000);
    post(2, NET_MAY_BE_EAGER | (sends ? 0 : NET_RECEIVE), 8, sends && differs ? 7 : 8);
    if (differs)
        post(3, NET_RECEIVE, 0, 0); /* which never completes */
    expect_received(sends || differs ? 0 : 8);
    coll_status status = coll_comm_error(comm);
    printf("%s: %s\n", coll_status_name(status), status ? coll_last_error() : "");
    coll_comm_leave(comm);
    allocation_destroy(client, &memory);
    coll_disconnect(client);
    return 0;
}
