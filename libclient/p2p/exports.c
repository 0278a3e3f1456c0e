#include "libclient/p2p/exports.h"

#include "libclient/memory/memory.h"
#include "libclient/p2p/imports.h"
#include "proto/export_table.h"

#include <linux/futex.h>
#include <sys/syscall.h>

/* Longer than a peer takes to notice its first export; see watch.h. */
#define LONGEST_WAIT (250 * MILLISECOND)
#define NAP_US 50

_Static_assert(EXPORT_HANDLE_WORDS * sizeof(uint64_t) == GPU_HANDLE_BYTES, "an entry holds one");

static struct export_entry *entry_of(const struct coll_comm *comm, const struct export *export)
{
    return &shm_export_table(&comm->shm, comm->member)->entries[export - comm->p2p->exports];
}

static void export_announce(const struct coll_comm *comm, const struct export *export)
{
    atomic_fetch_add(&entry_of(comm, export)->generation, 1);
    for (uint32_t member = 0; member < comm->size; member++) {
        _Atomic uint32_t *bell = &shm_export_table(&comm->shm, member)->bell;
        atomic_fetch_add(bell, 1);
        syscall(SYS_futex, bell, FUTEX_WAKE, 1, NULL, NULL, 0);
    }
}

/* Whether all members have acted on the entry's last change; or with `mapped`, have mapped it. */
static bool members_have_followed(const struct coll_comm *comm, const struct export *export,
                                  bool mapped)
{
    uint32_t wanted = 2 * entry_of(comm, export)->generation + 1;
    for (uint32_t member = 0; member < comm->size; member++) {
        uint32_t followed = shm_export_table(&comm->shm, member)
                                ->followed[comm->member][export - comm->p2p->exports];
        if (mapped ? followed != wanted
                   : (followed | 1) != wanted && !comm->shm.rank_blocks[member].left)
            return false;
    }
    return true;
}

static void peers_await(const struct coll_comm *comm, const struct export *export)
{
    uint64_t deadline = clock_now() + LONGEST_WAIT;
    while (!members_have_followed(comm, export, false) && !shm_halted(&comm->shm) &&
           clock_now() < deadline)
        usleep(NAP_US);
}

static struct export *export_find(const struct coll_comm *comm, const struct gpu_pointer *where)
{
    struct export *exports = comm->p2p->exports;
    for (struct export *export = exports; export < exports + KERNEL_EXPORTS; export ++)
        if (export->base == where->base && (!where->base || export->buffer_id == where->id))
            return export;
    return NULL;
}

static struct export *export_add(struct coll_comm *comm, const struct gpu_pointer *where)
{
    struct export *export = export_find(comm, &(struct gpu_pointer){0});
    uint64_t handle[EXPORT_HANDLE_WORDS];
    DEVICE_GUARD(guard, comm->device);
    if (!export || guard.error || guard.driver->ipc_export(where->base, (uint8_t *)handle))
        return NULL;
    *export = (struct export){.base = where->base, .buffer_id = where->id};
    struct export_entry *entry = entry_of(comm, export);
    entry->address = (uintptr_t)where->base;
    for (size_t i = 0; i < ARRAY_SIZE(handle); i++)
        entry->handle[i] = handle[i];
    export_announce(comm, export);
    imports_follow(comm); /* A rank may send to itself. */
    return export;
}

static void export_remove(const struct coll_comm *comm, struct export *export)
{
    *export = (struct export){0};
    export_announce(comm, export);
}

static bool memory_suits(const struct coll_comm *comm, const struct gpu_pointer *where)
{
    return comm->p2p && comm->p2p->reads_peers && where->memory == GPU_MEMORY_DEVICE &&
           where->exportable && where->device == comm->device->ordinal;
}

/* A graph keeps its offer for good, so a capture waits for the peers, once. */
static uint64_t operand_offer(struct call *call, const struct operand *operand)
{
    struct coll_comm *comm = call->comm;
    if (!memory_suits(comm, &operand->where))
        return 0;
    struct export *export = export_find(comm, &operand->where);
    if (!export && memory_is_allocated(comm->client, operand->base))
        export = export_add(comm, &operand->where);
    if (!export)
        return 0;
    if (call->stream.in_kernel && call->stream.capture && !export->captured) {
        export->captured = true;
        peers_await(comm, export);
    }
    if (!members_have_followed(comm, export, true))
        return 0;
    return OFFER | (uint64_t)(export - comm->p2p->exports) << OFFER_SHIFT |
           (uint64_t)(operand->base - export->base);
}

void exports_offer(struct call *call)
{
    struct p2p *p2p = call->comm->p2p;
    const struct call_spec *spec = &call->spec;
    uint64_t *offers = call->kernel.offers;
    bool read[SIDE_COUNT];
    offers[SIDE_INPUT] = offers[SIDE_OUTPUT] = 0;
    if (!p2p->reads_peers || spec->overwrites || !plan_pulls(&p2p->layout, &spec->signature, read))
        return;
    for (int side = 0; side < SIDE_COUNT; side++)
        offers[side] = read[side] && spec->operands[side].span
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
    struct export *export = export_find(comm, &where);
    if (export || (export = export_add(comm, &where)))
        export->registrations++;
}

static void exports_release(struct coll_comm *comm, const void *address, bool frees)
{
    struct gpu_pointer where;
    if (!address_suits(comm, address, &where))
        return;
    struct export *export = export_find(comm, &where);
    if (!export || (!frees && !export->registrations))
        return;
    export->registrations -= !frees;
    if (frees || (!export->registrations && !export->captured)) {
        export_remove(comm, export);
        peers_await(comm, export);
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

void exports_sweep(struct coll_comm *comm, bool all)
{
    struct p2p *p2p = comm->p2p;
    for (struct export *export = p2p->exports; export < p2p->exports + KERNEL_EXPORTS; export ++) {
        struct gpu_pointer where = {0};
        if (export->base && !all)
            comm->device->driver->pointer_describe(export->base, &where);
        if (export->base && (where.memory != GPU_MEMORY_DEVICE || where.id != export->buffer_id))
            export_remove(comm, export);
    }
}
