#include "libclient/p2p/p2p_buffer.h"

#include "libclient/comm/wait.h"

#define ZEROING_TIME (1 * SECOND)
/* A reader that takes longer has been stopped. Its import then has to keep the buffer alive. */
#define READING_TIME (5 * SECOND)

/* Members in one process use each other's buffers without IPC, so they count references. */
struct p2p_buffer_memory {
    _Atomic uint32_t users;
    struct client_device device; /* a copy, since the owner's client may go first */
    void *base;
};

static bool member_shares_process(const struct coll_comm *comm, uint32_t member)
{
    return comm->shm.rank_blocks[member].peer_info.process == comm->rank_block->peer_info.process;
}

static struct p2p_buffer_memory *p2p_buffer_memory_new(const struct coll_comm *comm)
{
    struct p2p_buffer_memory *memory = calloc(1, sizeof *memory);
    if (!memory || comm->device->driver->memory_alloc(P2P_BUFFER_BYTES, &memory->base)) {
        free(memory);
        return NULL;
    }
    memory->device.driver = comm->device->driver;
    memory->device.ordinal = comm->device->ordinal;
    for (uint32_t member = 0; member < comm->size; member++)
        memory->users += member_shares_process(comm, member);
    return memory;
}

static void p2p_buffer_memory_drop(struct p2p_buffer_memory *memory)
{
    if (!memory || --memory->users)
        return;
    DEVICE_GUARD(guard, &memory->device);
    if (!guard.error)
        guard.driver->memory_free(memory->base);
    free(memory);
}

void p2p_buffer_find_in_process(const struct coll_comm *comm)
{
    for (uint32_t member = 0; comm->p2p && member < comm->size; member++)
        if (member_shares_process(comm, member))
            comm->p2p->memories[member] =
                (void *)(uintptr_t)comm->shm.rank_blocks[member].peer_info.address;
}

bool p2p_buffer_export(struct coll_comm *comm)
{
    struct p2p_buffer *p2p = comm->p2p;
    struct peer_info *own = &comm->rank_block->peer_info;
    struct error ignored;
    void *mapped = NULL;
    DEVICE_GUARD(guard, comm->device);
    if (guard.error || !p2p ||
        device_load_program(comm->client, comm->device, p2p->channels, &ignored) ||
        !(p2p->memories[comm->member] = p2p_buffer_memory_new(comm)))
        return false;
    void *base = p2p->bases[comm->member] = p2p->memories[comm->member]->base;
    own->address = (uintptr_t)p2p->memories[comm->member];
    size_t bytes = (size_t)((char *)comm->shm.sync_points - (char *)comm->shm.gpu_counters);
    if (guard.driver->host_register(comm->shm.gpu_counters, bytes, &mapped))
        return false;
    p2p->mapped_counters = mapped;
    p2p->mapped_intact = (struct flag *)&p2p->mapped_counters[comm->size] + comm->member;
    comm->shm.intact[comm->member].value = 1;
    return comm->size == 1 || !guard.driver->ipc_export(base, own->handle);
}

static bool own_stream_has_drained(void *context)
{
    const struct client_device *device = context;
    return device->driver->stream_query(device->stream) != GPU_NOT_READY;
}

/* The fill may share a hardware queue with a stream that waits for a rank which is joining this. */
bool p2p_buffer_zero_counters(struct coll_comm *comm)
{
    struct client_device *device = comm->device;
    DEVICE_GUARD(guard, device);
    return comm->p2p->channels && !guard.error &&
           !guard.driver->memory_fill(p2p_buffer_counters(comm->p2p, comm->member), 0,
                                      P2P_BUFFER_COUNTERS_BYTES, device->stream) &&
           comm_await(comm, own_stream_has_drained, device, clock_now() + ZEROING_TIME, false) &&
           !guard.driver->stream_query(device->stream);
}

/* This fails where the GPUs have no peer access. */
bool p2p_buffer_import(struct coll_comm *comm)
{
    struct p2p_buffer *p2p = comm->p2p;
    DEVICE_GUARD(guard, comm->device);
    int error = guard.error;
    for (uint32_t member = 0; !error && member < comm->size; member++) {
        const struct peer_info *other = &comm->shm.rank_blocks[member].peer_info;
        size_t bytes;
        if (member == comm->member)
            continue;
        if (p2p->memories[member]) {
            p2p->bases[member] = p2p->memories[member]->base;
            error = guard.driver->device_enable_peer((int)other->ordinal);
        } else if (!(error = guard.driver->ipc_open(other->handle, (void **)&p2p->bases[member],
                                                    &bytes))) {
            p2p->opened |= 1U << member;
        }
    }
    return !error;
}

static bool members_have_finished(void *context)
{
    const struct coll_comm *comm = context;
    const struct shm *shm = &comm->shm;
    uint64_t last = shm_queue_head(shm, comm->member, COLLECTIVE_OP_QUEUE)->seq;
    for (uint32_t member = 0; member < shm->members; member++) {
        const struct queue_head *head = shm_queue_head(shm, member, COLLECTIVE_OP_QUEUE);
        if (head->taken && head->seq == last && !shm->rank_blocks[member].left)
            return false;
    }
    return true;
}

void p2p_buffer_await_readers(struct coll_comm *comm)
{
    if (comm->p2p && comm->p2p->channels)
        comm_await(comm, members_have_finished, comm, clock_now() + READING_TIME, false);
}

void p2p_buffer_clear(struct coll_comm *comm)
{
    CLEANUP(free_pointer) struct p2p_buffer *p2p = comm->p2p;
    if (!p2p)
        return;
    comm->p2p = NULL;
    DEVICE_GUARD(guard, comm->device);
    if (guard.error)
        return;
    if (p2p->mapped_counters)
        guard.driver->host_unregister(comm->shm.gpu_counters);
    for (uint32_t member = 0; member < comm->size; member++)
        if (p2p->opened >> member & 1)
            guard.driver->ipc_close(p2p->bases[member]);
    for (uint32_t member = 0; member < comm->size; member++)
        p2p_buffer_memory_drop(p2p->memories[member]);
}
