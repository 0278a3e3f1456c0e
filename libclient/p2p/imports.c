#include "libclient/p2p/imports.h"

#include "base/mailbox.h"
#include "libclient/comm/wait.h"
#include "libclient/p2p/quiet.h"
#include "proto/export_table.h"

#include <linux/futex.h>
#include <sys/syscall.h>

/* Where this process has mapped each member's exports. The thread owns it. */
struct imports {
    struct gpu_import {
        void *base;
        size_t virtual_bytes;
        bool is_ipc; /* With neither, it is this process's own address. */
    } of[KERNEL_MAX_RANKS][KERNEL_EXPORTS];
};

/*
 * Later kernels find no address. Earlier ones are done with virtual memory, since its owner's calls
 * have ended; see kernels/direct/lease.h.
 */
static void import_close(const struct coll_comm *comm, uint32_t member, uint32_t number,
                         struct gpu_import *import)
{
    if (import->base)
        p2p_copy(comm, &comm->device_comm->imports[member][number], &(u64){0}, sizeof(u64));
    if (import->virtual_bytes)
        comm->device->driver->virtual_unmap(import->base, import->virtual_bytes);
    if (import->is_ipc)
        comm->device->driver->ipc_close(import->base);
    *import = (struct gpu_import){0};
}

static bool deposit_map(const struct coll_comm *comm, uint32_t member, uint64_t region,
                        size_t bytes, void **base)
{
    Colld__MapPeer map = COLLD__MAP_PEER__INIT;
    map.handle = comm_handle(comm);
    map.member = member;
    map.region = region;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    return !client_call_once(comm->client, RPC(MAP_PEER), &map, RPC_TIMEOUT, REPLY(REGION), &reply,
                             &(struct error){0}) &&
           reply.fds[0] >= 0 &&
           !comm->device->driver->virtual_import(reply.fds[0], bytes, false, base);
}

static bool import_open(const struct coll_comm *comm, uint32_t member, uint32_t number,
                        uint32_t generation, struct gpu_import *import)
{
    const struct gpu_driver *driver = comm->device->driver;
    struct export_entry *entry = &shm_export_table(&comm->shm, member)->entries[number];
    uint64_t handle[EXPORT_HANDLE_WORDS], region = entry->region;
    /* Another GPU of this process may lack access to the owner's mapping of virtual memory. */
    struct gpu_import opened = {(void *)(uintptr_t)entry->address,
                                member == comm->member ? 0 : entry->bytes,
                                !region && !member_shares_process(comm, member)};
    for (size_t i = 0; i < ARRAY_SIZE(handle); i++)
        handle[i] = entry->handle[i];
    if (entry->generation != generation ||
        (opened.virtual_bytes &&
         !deposit_map(comm, member, region, opened.virtual_bytes, &opened.base)) ||
        (opened.is_ipc && driver->ipc_open((uint8_t *)handle, &opened.base, &(size_t){0})))
        return false;
    *import = opened;
    return p2p_copy(comm, &comm->device_comm->imports[member][number], &import->base, sizeof(u64));
}

/* `followed` is twice the export's generation, plus 1 if it is mapped. */
static bool import_is_current(uint32_t followed, uint32_t generation)
{
    return (followed | 1) == 2 * generation + 1;
}

/* Returns false if something is left to close. Without a wait, it closes everything at once. */
static bool imports_update(const struct coll_comm *comm, struct imports *imports,
                           struct quiet_wait *wait)
{
    bool ending = !wait, is_done = true;
    DEVICE_GUARD(guard, comm->device);
    for (uint32_t i = 0; !guard.error && i < comm->shm.members * KERNEL_EXPORTS; i++) {
        uint32_t member = i / KERNEL_EXPORTS, number = i % KERNEL_EXPORTS;
        _Atomic uint32_t *followed =
            &shm_export_table(&comm->shm, comm->member)->followed[member][number];
        uint32_t generation = shm_export_table(&comm->shm, member)->entries[number].generation;
        struct gpu_import *import = &imports->of[member][number];
        if (!ending && import_is_current(*followed, generation))
            continue;
        if (!ending && import->is_ipc && !(is_done && quiet_reach(wait))) {
            is_done = false;
            continue;
        }
        import_close(comm, member, number, import);
        bool opens = !ending && generation % 2;
        if (opens) /* That may wait for the daemon. */
            quiet_end(wait);
        *followed =
            2 * generation + (opens && import_open(comm, member, number, generation, import));
    }
    return is_done;
}

static void *imports_run(void *argument)
{
    struct coll_comm *comm = argument;
    _Atomic uint32_t *bell = &shm_export_table(&comm->shm, comm->member)->bell;
    struct imports imports = {0};
    struct quiet_wait wait = {0};
    struct timespec poll = timespec_from(QUIET_POLL);
    for (uint32_t seen; seen = *bell, !comm->p2p->importer.stopping;) {
        bool is_done = imports_update(comm, &imports, &wait);
        if (is_done)
            quiet_end(&wait);
        syscall(SYS_futex, bell, FUTEX_WAIT, seen, is_done ? NULL : &poll, NULL, 0);
    }
    quiet_end(&wait);
    imports_update(comm, &imports, NULL);
    return NULL;
}

void imports_ring(const struct coll_comm *comm, uint32_t member)
{
    _Atomic uint32_t *bell = &shm_export_table(&comm->shm, member)->bell;
    atomic_fetch_add(bell, 1);
    syscall(SYS_futex, bell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void imports_follow(struct coll_comm *comm)
{
    struct importer *importer = &comm->p2p->importer;
    if (!importer->running && !importer->stopping &&
        shm_export_table(&comm->shm, comm->member)->bell)
        importer->running = !thread_start(&importer->thread, "collclient-ipc", imports_run, comm);
}

static bool imports_are_current(void *context)
{
    struct coll_comm *comm = context;
    imports_follow(comm);
    for (uint32_t i = 0; i < comm->shm.members * KERNEL_EXPORTS; i++) {
        uint32_t member = i / KERNEL_EXPORTS, number = i % KERNEL_EXPORTS;
        if (!import_is_current(shm_export_table(&comm->shm, comm->member)->followed[member][number],
                               shm_export_table(&comm->shm, member)->entries[number].generation))
            return false;
    }
    return true;
}

void imports_await(struct coll_comm *comm)
{
    quiet_await(comm, imports_are_current, comm,
                deadline_after(comm->params.options.join_timeout_ms));
}

void imports_clear(struct coll_comm *comm)
{
    struct importer *importer = &comm->p2p->importer;
    importer->stopping = true;
    if (!importer->running)
        return;
    imports_ring(comm, comm->member);
    pthread_join(importer->thread, NULL);
    importer->running = false;
}
