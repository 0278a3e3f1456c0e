#include "libclient/p2p/inbox.h"

#include "libclient/comm/mapping.h"
#include "libclient/comm/wait.h"
#include "libclient/gpu/sync_points.h"
#include "proto/stats.h"

_Static_assert(offsetof(struct host_queue, refused) == offsetof(struct queue_head, refused) &&
                   offsetof(struct host_queue, seq) == offsetof(struct queue_head, seq) &&
                   offsetof(struct host_queue, retired) == offsetof(struct queue_head, retired) &&
                   sizeof(struct host_queue) == sizeof(struct queue_head),
               "kernels read queue heads");

/* Members in one process use each other's inboxes without IPC, so they count references. */
struct gpu_inbox {
    struct list node;
    uint64_t number; /* by which those members find it */
    uint32_t users;
    struct client_device device; /* a copy, since the owner's client may go first */
    void *base;
};

static struct {
    pthread_mutex_t lock;
    struct list all;
    uint64_t last_number;
} inboxes = {PTHREAD_MUTEX_INITIALIZER, {&inboxes.all, &inboxes.all}, 0};

static void gpu_inbox_add(struct gpu_inbox *inbox)
{
    pthread_mutex_lock(&inboxes.lock);
    inbox->number = ++inboxes.last_number;
    inbox->users = 1;
    list_append(&inboxes.all, &inbox->node);
    pthread_mutex_unlock(&inboxes.lock);
}

/* NULL if its owner has given up already. */
static struct gpu_inbox *gpu_inbox_hold(uint64_t number)
{
    struct gpu_inbox *found = NULL;
    pthread_mutex_lock(&inboxes.lock);
    list_for_each(struct gpu_inbox, inbox, &inboxes.all, node)
        found = inbox->number == number ? inbox : found;
    if (found)
        found->users++;
    pthread_mutex_unlock(&inboxes.lock);
    return found;
}

static void gpu_inbox_drop(struct gpu_inbox *inbox)
{
    if (!inbox)
        return;
    pthread_mutex_lock(&inboxes.lock);
    bool unused = !--inbox->users;
    if (unused)
        list_remove(&inbox->node);
    pthread_mutex_unlock(&inboxes.lock);
    if (!unused)
        return;
    DEVICE_GUARD(guard, &inbox->device);
    if (!guard.error)
        guard.driver->memory_free(inbox->base);
    free(inbox);
}

static bool own_stream_has_drained(void *context)
{
    const struct client_device *device = context;
    return device->driver->stream_query(device->stream) != GPU_NOT_READY;
}

static bool own_stream_await(struct coll_comm *comm)
{
    return comm_await(comm, own_stream_has_drained, comm->device,
                      deadline_after(comm->params.options.join_timeout_ms), false) &&
           !comm->device->driver->stream_query(comm->device->stream);
}

static bool inbox_export_gpu(struct coll_comm *comm, size_t bytes)
{
    const struct gpu_driver *driver = comm->device->driver;
    struct peer_info *own = &comm->rank_block->peer_info;
    struct gpu_inbox *inbox = calloc(1, sizeof *inbox);
    if (!inbox || driver->memory_alloc_coherent(round_up(bytes, GPU_PAGE_BYTES), &inbox->base)) {
        free(inbox);
        return false;
    }
    inbox->device.driver = driver;
    inbox->device.ordinal = comm->device->ordinal;
    gpu_inbox_add(inbox);
    comm->p2p->shared[comm->member] = inbox;
    own->address = inbox->number;
    return !driver->memory_fill(inbox->base, 0, inbox_state_bytes(&comm->p2p->layout),
                                comm->device->stream) &&
           (comm->shm.members == 1 || !driver->ipc_export(inbox->base, own->handle)) &&
           own_stream_await(comm);
}

bool inbox_export(struct coll_comm *comm)
{
    struct p2p *p2p = comm->p2p;
    struct error ignored;
    DEVICE_GUARD(guard, comm->device);
    if (guard.error || device_load_program(comm->client, comm->device, true, &ignored))
        return false;
    if (!p2p->pinned)
        return inbox_export_gpu(comm, inbox_bytes(&p2p->layout));
    if (allocation_create(comm->client, NULL, inbox_bytes(&p2p->layout), &p2p->host_inbox,
                          &ignored))
        return false;
    device_draw_near(comm->device, p2p->host_inbox.base, p2p->host_inbox.bytes);
    comm->rank_block->peer_info.region = p2p->host_inbox.region;
    return true;
}

static void *inbox_import_pinned(struct coll_comm *comm, uint32_t member)
{
    struct p2p *p2p = comm->p2p;
    struct error ignored;
    const struct allocation *memory = &p2p->host_inbox;
    if (member != comm->member) {
        if (mapping_await(comm, member, comm->shm.rank_blocks[member].peer_info.region,
                          &p2p->mappings[member], &ignored))
            return NULL;
        memory = &p2p->mappings[member]->memory;
    }
    void *mapped;
    if (comm->device->driver->host_register(memory->base, memory->bytes, &mapped))
        return NULL;
    p2p->registered[p2p->registered_count++] = memory->base;
    return mapped;
}

static void *inbox_import_gpu(struct coll_comm *comm, uint32_t member)
{
    const struct peer_info *other = &comm->shm.rank_blocks[member].peer_info;
    const struct gpu_driver *driver = comm->device->driver;
    struct gpu_inbox **shared = &comm->p2p->shared[member];
    void *base;
    size_t bytes;
    if (member == comm->member)
        return (*shared)->base;
    if (member_shares_process(comm, member))
        return (*shared = gpu_inbox_hold(other->address)) &&
                       !driver->device_enable_peer(other->ordinal)
                   ? (*shared)->base
                   : NULL;
    if (driver->ipc_open(other->handle, &base, &bytes))
        return NULL;
    return comm->p2p->opened[member] = base;
}

bool inbox_import(struct coll_comm *comm)
{
    struct p2p *p2p = comm->p2p;
    DEVICE_GUARD(guard, comm->device);
    bool imported = !guard.error;
    for (uint32_t member = 0; imported && member < comm->shm.members; member++)
        imported = (p2p->table.inboxes[member] = p2p->pinned ? inbox_import_pinned(comm, member)
                                                             : inbox_import_gpu(comm, member));
    return imported;
}

/* The GPU's address of something in this member's GPU section. */
static void *section_address(const struct coll_comm *comm, const void *address)
{
    const char *section = (const char *)shm_sync_point(&comm->shm, comm->member, 0);
    return (char *)comm->streams.mapped_sync_points + ((const char *)address - section);
}

static bool table_fill(struct coll_comm *comm)
{
    struct device_table *table = &comm->p2p->table;
    const struct shm *shm = &comm->shm;
    if (sync_points_map(comm, comm->device, &(struct error){0}))
        return false;
    table->rank = comm->member;
    table->log = section_address(comm, shm_kernel_log(shm, comm->member));
    table->heads = section_address(comm, shm_queue_head(shm, comm->member, 0));
    table->replay_fences = section_address(comm, shm_replay_fence(shm, comm->member, 0));
    return true;
}

bool device_comm_create(struct coll_comm *comm)
{
    DEVICE_GUARD(guard, comm->device);
    size_t bytes =
        sizeof(struct device_comm) + op_queue_count(comm->size) * sizeof(struct device_queue);
    CLEANUP(free_pointer) struct device_comm *image = calloc(1, bytes);
    if (guard.error || !image)
        return false;
    /* Either may be there from an attempt with inboxes in GPU memory, or from before a repair. */
    if ((!comm->p2p->table.replay_fences && !table_fill(comm)) ||
        (!comm->device_comm && guard.driver->memory_alloc(bytes, (void **)&comm->device_comm)))
        return false;
    comm->p2p->table.layout = comm->p2p->layout;
    image->table = comm->p2p->table;
    memcpy(image->ranks, comm->local_ranks, comm->shm.members * sizeof *image->ranks);
    memcpy(image->table.latency_bounds, latency_bounds, sizeof latency_bounds);
    return !guard.driver->stream_copy(comm->device->stream, comm->device_comm, image, bytes) &&
           own_stream_await(comm);
}

/* A peer may still write to this rank's inbox, but its import keeps the memory alive. */
void inboxes_unmap(struct coll_comm *comm)
{
    struct p2p *p2p = comm->p2p;
    DEVICE_GUARD(guard, comm->device);
    for (uint32_t member = 0; member < comm->shm.members; member++) {
        if (!guard.error && p2p->opened[member])
            guard.driver->ipc_close(p2p->opened[member]);
        p2p->opened[member] = NULL;
        gpu_inbox_drop(p2p->shared[member]);
        p2p->shared[member] = NULL;
    }
}

void inboxes_clear(struct coll_comm *comm)
{
    struct p2p *p2p = comm->p2p;
    DEVICE_GUARD(guard, comm->device);
    while (!guard.error && p2p->registered_count)
        guard.driver->host_unregister(p2p->registered[--p2p->registered_count]);
    inboxes_unmap(comm);
    if (p2p->host_inbox.base)
        allocation_destroy(comm->client, &p2p->host_inbox);
    p2p->table = (struct device_table){0};
    memset(p2p->mappings, 0, sizeof p2p->mappings);
}
