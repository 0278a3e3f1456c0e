#include "libclient/p2p/suspend.h"

#include "libclient/p2p/inbox.h"

size_t inbox_gpu_bytes(const struct coll_comm *comm)
{
    return comm->p2p && !comm->p2p->pinned ? inbox_bytes(&comm->p2p->layout) : 0;
}

static bool table_upload(const struct coll_comm *comm)
{
    return p2p_copy(comm, comm->device_comm->table.inboxes, comm->p2p->table.inboxes,
                    sizeof comm->p2p->table.inboxes);
}

bool inbox_save(struct coll_comm *comm)
{
    size_t bytes = inbox_state_bytes(&comm->p2p->layout);
    return (comm->saved_inbox = malloc(bytes)) &&
           p2p_copy(comm, comm->saved_inbox, comm->p2p->table.inboxes[comm->member], bytes);
}

void inboxes_release(struct coll_comm *comm)
{
    struct p2p *p2p = comm->p2p;
    inboxes_unmap(comm);
    /* A replay that comes too early must fault, and not write to the memory's next owner. */
    memset(p2p->table.inboxes, 0, sizeof p2p->table.inboxes);
    table_upload(comm);
}

bool inbox_recreate(struct coll_comm *comm)
{
    comm->rank_block->peer_info.address = 0;
    return inbox_export(comm);
}

bool inboxes_restore(struct coll_comm *comm, bool all_exist)
{
    return all_exist && inbox_import(comm) &&
           p2p_copy(comm, comm->p2p->table.inboxes[comm->member], comm->saved_inbox,
                    inbox_state_bytes(&comm->p2p->layout)) &&
           table_upload(comm);
}
