#include "libclient/p2p/exports.h"

#include "libclient/comm/wait.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/memory/memory.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/p2p/imports.h"
#include "libclient/p2p/quiet.h"
#include "proto/export_table.h"

/* Longer than a peer takes to notice its first export; see watch.h. */
#define LONGEST_WAIT (250 * MILLISECOND)
/* A failed export may have cost a call to the daemon. */
#define RETRY_PAUSE (1 * SECOND)

_Static_assert(EXPORT_HANDLE_WORDS * sizeof(uint64_t) == GPU_HANDLE_BYTES, "an entry holds one");

static struct export_entry *entry_of(const struct coll_comm *comm, const struct gpu_export *shown)
{
    return &shm_export_table(&comm->shm, comm->member)->entries[shown - comm->p2p->exports];
}

static void export_announce(const struct coll_comm *comm, const struct gpu_export *shown)
{
    atomic_fetch_add(&entry_of(comm, shown)->generation, 1);
    for (uint32_t member = 0; member < comm->shm.members; member++)
        imports_ring(comm, member);
}

/* Whether all members have acted on the entry's last change; or with `mapped`, have mapped it. */
static bool members_have_followed(const struct coll_comm *comm, const struct gpu_export *shown,
                                  bool mapped)
{
    uint32_t wanted = 2 * entry_of(comm, shown)->generation + 1;
    for (uint32_t member = 0; member < comm->shm.members; member++) {
        uint32_t followed = shm_export_table(&comm->shm, member)
                                ->followed[comm->member][shown - comm->p2p->exports];
        if (mapped ? followed != wanted
                   : (followed | 1) != wanted && !comm->shm.rank_blocks[member].left)
            return false;
    }
    return true;
}

struct export_change {
    const struct coll_comm *comm;
    const struct gpu_export *shown;
};

static bool change_is_followed(void *context)
{
    const struct export_change *change = context;
    return members_have_followed(change->comm, change->shown, false);
}

static void peers_await(struct coll_comm *comm, const struct gpu_export *shown, uint64_t deadline)
{
    quiet_await(comm, change_is_followed, &(struct export_change){comm, shown}, deadline);
}

static struct gpu_export *export_find(const struct coll_comm *comm, const struct gpu_pointer *where)
{
    struct gpu_export *exports = comm->p2p->exports;
    for (struct gpu_export *shown = exports; shown < exports + KERNEL_EXPORTS; shown++)
        if (shown->base == where->base && shown->buffer_id == where->id)
            return shown;
    return NULL;
}

/* A peer that has yet to unmap an entry's last allocation could not map the next. */
static struct gpu_export *export_find_free(const struct coll_comm *comm)
{
    struct gpu_export *exports = comm->p2p->exports;
    for (struct gpu_export *shown = exports; shown < exports + KERNEL_EXPORTS; shown++)
        if (!shown->base &&
            (!entry_of(comm, shown)->generation || members_have_followed(comm, shown, false)))
            return shown;
    return NULL;
}

static bool export_publish(const struct coll_comm *comm, struct gpu_export *shown)
{
    uint64_t handle[EXPORT_HANDLE_WORDS] = {0};
    DEVICE_GUARD(guard, comm->device);
    if (shown->virtual_bytes
            ? !(shown->region = region_deposit(comm->client, comm->device, shown->base))
            : guard.error || guard.driver->ipc_export(shown->base, (uint8_t *)handle))
        return false;
    struct export_entry *entry = entry_of(comm, shown);
    entry->address = (uintptr_t)shown->base;
    entry->region = shown->region;
    entry->bytes = shown->virtual_bytes;
    for (size_t i = 0; i < ARRAY_SIZE(handle); i++)
        entry->handle[i] = handle[i];
    export_announce(comm, shown);
    return true;
}

static struct gpu_export *export_add(struct coll_comm *comm, const struct gpu_pointer *where)
{
    struct gpu_export *shown = export_find_free(comm);
    if (!shown)
        return NULL;
    *shown = (struct gpu_export){.base = where->base,
                                 .buffer_id = where->id,
                                 .virtual_bytes = where->is_virtual ? where->bytes : 0};
    if (!export_publish(comm, shown)) {
        comm->p2p->export_after = clock_now() + RETRY_PAUSE;
        *shown = (struct gpu_export){0};
        return NULL;
    }
    imports_follow(comm); /* Every member answers, this one too. */
    return shown;
}

static void export_remove(const struct coll_comm *comm, struct gpu_export *shown)
{
    region_release(comm->client, shown->region);
    *shown = (struct gpu_export){0};
    export_announce(comm, shown);
}

static bool memory_suits(const struct coll_comm *comm, const struct gpu_pointer *where)
{
    return comm->p2p && comm->p2p->uses_exports && where->memory == GPU_MEMORY_DEVICE &&
           where->exportable && where->device == comm->device->ordinal;
}

static bool export_is_unwanted(const struct gpu_export *shown)
{
    return shown->deregistered && !shown->registrations && !shown->captured;
}

/* A graph keeps its offer for good, so a capture waits for the peers, once. */
static uint64_t operand_offer(struct call *call, const struct operand *operand)
{
    struct coll_comm *comm = call->comm;
    if (!memory_suits(comm, &operand->where))
        return 0;
    struct gpu_export *shown = export_find(comm, &operand->where);
    if (!shown && memory_is_allocated(comm->client, operand->base) &&
        clock_now() >= comm->p2p->export_after)
        shown = export_add(comm, &operand->where);
    if (!shown || (export_is_unwanted(shown) && !memory_is_allocated(comm->client, operand->base)))
        return 0;
    if (call->stream.in_kernel && call->stream.capture && !shown->captured) {
        shown->captured = true;
        peers_await(comm, shown, clock_now() + LONGEST_WAIT);
    }
    if (!members_have_followed(comm, shown, true))
        return 0;
    return OFFER | (uint64_t)(shown - comm->p2p->exports) << OFFER_SHIFT |
           (uint64_t)(operand->base - shown->base);
}

void exports_offer(struct call *call)
{
    struct p2p *p2p = call->comm->p2p;
    const struct call_spec *spec = &call->spec;
    uint64_t *offers = call->kernel.offers;
    bool used[SIDE_COUNT];
    offers[SIDE_INPUT] = offers[SIDE_OUTPUT] = 0;
    if (spec->overwrites || spec->length)
        return;
    if (call->op_queue->number == op_queue_with(call->comm->rank, false)) {
        const struct operand *input = &spec->operands[SIDE_INPUT];
        /* An offer waits for its receive, which a lone send may be expected not to. */
        bool offers_own = call->stream.shares_group
                              ? plan_offers_own(&spec->signature)
                              : plan_offers(&p2p->layout, &spec->signature, used);
        if (input->device == call->comm->device && offers_own)
            offers[SIDE_INPUT] = OFFER | (uintptr_t)input->base;
        return;
    }
    if (!p2p->uses_exports || op_queue_crosses_nodes(call->op_queue) ||
        !plan_offers(&p2p->layout, &spec->signature, used))
        return;
    for (int side = 0; side < SIDE_COUNT; side++)
        offers[side] = used[side] && spec->operands[side].span
                           ? operand_offer(call, &spec->operands[side])
                           : OFFER;
    if (!offers[SIDE_INPUT] || !offers[SIDE_OUTPUT])
        offers[SIDE_INPUT] = offers[SIDE_OUTPUT] = 0;
}

static bool address_suits(const struct coll_comm *comm, const void *address,
                          struct gpu_pointer *where)
{
    if (!comm->p2p)
        return false;
    comm->device->driver->pointer_describe(address, where);
    return memory_suits(comm, where);
}

void exports_register(struct coll_comm *comm, const void *address)
{
    struct gpu_pointer where;
    if (!address_suits(comm, address, &where))
        return;
    struct gpu_export *shown = export_find(comm, &where);
    if (shown || (shown = export_add(comm, &where)))
        shown->registrations++;
}

coll_status exports_keep(struct coll_comm *comm, const void *address, uint64_t *number,
                         struct error *err)
{
    struct gpu_pointer where;
    struct gpu_export *shown = NULL;
    if (address_suits(comm, address, &where) && !(shown = export_find(comm, &where)))
        shown = export_add(comm, &where);
    if (!shown)
        return error_set(err, COLL_ERR_DEVICE,
                         "cannot export GPU memory to the node's other ranks");
    shown->captured = true;
    *number = (uint64_t)(shown - comm->p2p->exports);
    peers_await(comm, shown, deadline_after(comm->params.options.timeout_ms));
    return members_have_followed(comm, shown, true)
               ? COLL_OK
               : error_set(err, COLL_ERR_DEVICE,
                           "a rank of this node has not mapped its GPU memory");
}

static bool kernels_are_idle(struct coll_comm *comm)
{
    return p2p_passed(comm, UINT64_MAX) && replay_orders_are_idle(comm) && !comm_is_busy(comm);
}

/* Then the next removal would be awaited in vain too. */
static bool peers_are_behind(const struct coll_comm *comm)
{
    struct gpu_export *exports = comm->p2p->exports;
    for (struct gpu_export *shown = exports; shown < exports + KERNEL_EXPORTS; shown++)
        if (!shown->base && entry_of(comm, shown)->generation &&
            !members_have_followed(comm, shown, false))
            return true;
    return false;
}

static void exports_release(struct coll_comm *comm, const void *address, bool frees)
{
    struct gpu_pointer where;
    if (!address_suits(comm, address, &where))
        return;
    struct gpu_export *shown = export_find(comm, &where);
    if (!shown || (!frees && !shown->registrations))
        return;
    shown->registrations -= !frees;
    shown->deregistered |= !frees;
    if ((frees || export_is_unwanted(shown)) && kernels_are_idle(comm)) {
        bool waits = shown->virtual_bytes || !peers_are_behind(comm);
        region_release_and_wait(comm->client, shown->region);
        shown->region = 0;
        export_remove(comm, shown);
        peers_await(comm, shown, clock_now() + (waits ? LONGEST_WAIT : 0));
    }
}

void exports_deregister(struct coll_comm *comm, const void *address)
{
    exports_release(comm, address, false);
}

void exports_withdraw(struct coll_comm *comm, const void *address)
{
    exports_release(comm, address, true);
}

void exports_end(struct coll_comm *comm, const void *address)
{
    struct gpu_pointer where;
    struct gpu_export *shown =
        address_suits(comm, address, &where) ? export_find(comm, &where) : NULL;
    if (shown)
        export_remove(comm, shown);
}

static bool export_was_freed(const struct coll_comm *comm, const struct gpu_export *shown)
{
    struct gpu_pointer where;
    comm->device->driver->pointer_describe(shown->base, &where);
    return where.memory != GPU_MEMORY_DEVICE || where.id != shown->buffer_id;
}

void exports_announce_all(struct coll_comm *comm)
{
    struct gpu_export *exports = comm->p2p->exports;
    for (struct gpu_export *shown = exports; shown < exports + KERNEL_EXPORTS; shown++) {
        region_release_and_wait(comm->client, shown->region);
        shown->region = 0;
        /* One that a graph offers stays, so that the repair fails. */
        if (shown->base &&
            (export_was_freed(comm, shown) || (!export_publish(comm, shown) && !shown->captured)))
            *shown = (struct gpu_export){0};
    }
}

coll_status exports_await_captured(struct coll_comm *comm, struct error *err)
{
    struct gpu_export *exports = comm->p2p->exports;
    uint64_t deadline = deadline_after(comm->params.options.join_timeout_ms);
    for (const struct gpu_export *shown = exports; shown < exports + KERNEL_EXPORTS; shown++) {
        if (!shown->captured)
            continue;
        peers_await(comm, shown, deadline);
        if (!members_have_followed(comm, shown, true))
            return error_set(err, COLL_ERR_DEVICE,
                             "a peer could not map a graph's zero-copy buffer");
    }
    return COLL_OK;
}

void exports_sweep(struct coll_comm *comm, bool all)
{
    struct p2p *p2p = comm->p2p;
    for (struct gpu_export *shown = p2p->exports; shown < p2p->exports + KERNEL_EXPORTS; shown++)
        if (shown->base && (all || export_was_freed(comm, shown) ||
                            (export_is_unwanted(shown) && kernels_are_idle(comm))))
            export_remove(comm, shown);
}
