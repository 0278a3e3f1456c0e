#include "libclient/comm/mapping.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"

#include <sys/mman.h>

/* The daemon empties a region that its owner frees, so a stale mapping costs only addresses. */
#define MAX_IDLE_MAPPINGS 1024
#define RETRY_PAUSE_US 2000

static void mapping_free(struct mapping *mapping)
{
    list_remove(&mapping->node);
    munmap(mapping->memory.base, mapping->memory.bytes);
    free(mapping);
}

void mapping_let_go(struct coll_comm *comm, struct mapping *held)
{
    if (!held || --held->holders || ++comm->mappings.idle <= MAX_IDLE_MAPPINGS)
        return;
    list_for_each(struct mapping, mapping, &comm->mappings.list, node) {
        if (!mapping->holders) {
            mapping_free(mapping);
            comm->mappings.idle--;
            return;
        }
    }
}

static struct mapping *mapping_find(struct coll_comm *comm, uint64_t region)
{
    for (struct list *node = comm->mappings.list.previous; node != &comm->mappings.list;
         node = node->previous) {
        struct mapping *mapping = CONTAINER_OF(node, struct mapping, node);
        if (mapping->memory.region == region) {
            comm->mappings.idle -= !mapping->holders;
            list_remove(node);
            return mapping;
        }
    }
    return NULL;
}

static struct mapping *mapping_new(struct coll_comm *comm, uint32_t member, uint64_t region,
                                   struct error *err)
{
    Colld__MapPeer map = COLLD__MAP_PEER__INIT;
    map.handle = comm_handle(comm);
    map.member = member;
    map.region = region;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    struct mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping)
        error_format(err, COLL_ERR_NO_MEMORY, "out of memory");
    else if (!client_call(comm->client, RPC(MAP_PEER), &map, RPC_TIMEOUT, REPLY(REGION), &reply,
                          err) &&
             !allocation_map(&mapping->memory, &reply, err))
        return mapping;
    free(mapping);
    if (err->status == COLL_ERR_PEER_LOST)
        error_format(err, COLL_ERR_PEER_LOST, "%s exited, or freed its buffer, in mid-call",
                     RANK_NAME(comm->global_ranks, comm->local_ranks[member]));
    if (err->status == COLL_ERR_TIMEOUT)
        error_format(err, COLL_ERR_TIMEOUT, "%s has not come to the restarted colld",
                     RANK_NAME(comm->global_ranks, comm->local_ranks[member]));
    return NULL;
}

coll_status mapping_replace(struct coll_comm *comm, uint32_t member, uint64_t region,
                            struct mapping **held, struct error *err)
{
    struct mapping *mapping = mapping_find(comm, region);
    if (!mapping && !(mapping = mapping_new(comm, member, region, err)))
        return err->status;
    list_append(&comm->mappings.list, &mapping->node);
    mapping->holders++;
    mapping_let_go(comm, *held);
    *held = mapping;
    return COLL_OK;
}

coll_status mapping_await(struct coll_comm *comm, uint32_t member, uint64_t region,
                          struct mapping **held, struct error *err)
{
    uint64_t deadline = deadline_after(comm->params.options.timeout_ms);
    coll_status status;
    while ((status = mapping_hold(comm, member, region, held, err)) == COLL_ERR_TIMEOUT &&
           clock_now() < deadline) {
        if (shm_halted(&comm->shm))
            return comm_verdict(comm, err);
        usleep(RETRY_PAUSE_US);
    }
    return status;
}

void mappings_clear(struct coll_comm *comm)
{
    list_for_each(struct mapping, mapping, &comm->mappings.list, node)
        mapping_free(mapping);
    comm->mappings.idle = 0;
}
