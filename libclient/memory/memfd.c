#include "libclient/memory/memfd.h"

#include <fcntl.h>
#include <sys/resource.h>

#define SHARE_OF_FILES 8

static bool memfds_have_room(const struct coll_client *client)
{
    struct rlimit files;
    return !getrlimit(RLIMIT_NOFILE, &files) &&
           client->reattach.memfd_count < files.rlim_cur / SHARE_OF_FILES;
}

bool memfd_keep(struct coll_client *client, struct rpc_reply *reply, struct memfd **memfd)
{
    const Colld__Region *region = reply->reply->region;
    pthread_mutex_lock(&client->reattach.lock);
    bool current = reply->generation == client->rpc.generation;
    *memfd = current && memfds_have_room(client) ? malloc(sizeof **memfd) : NULL;
    if (*memfd) {
        **memfd = (struct memfd){.fd = reply->fds[0], .region = region->id, .bytes = region->bytes};
        reply->fds[0] = -1;
        list_append(&client->reattach.memfds, &(*memfd)->node);
        client->reattach.memfd_count++;
    }
    pthread_mutex_unlock(&client->reattach.lock);
    return current;
}

void memfd_free(struct coll_client *client, struct memfd *memfd)
{
    if (!memfd)
        return;
    pthread_mutex_lock(&client->reattach.lock);
    list_remove(&memfd->node);
    client->reattach.memfd_count--;
    bool alone = memfd->refused || (client->lost && rpc_daemon_has_exited(&client->rpc));
    pthread_mutex_unlock(&client->reattach.lock);
    if (alone)
        fallocate(memfd->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)memfd->bytes);
    close(memfd->fd);
    free(memfd);
}

coll_status memfds_restore(struct coll_client *client, struct rpc_client *fresh, struct error *err)
{
    list_for_each(struct memfd, memfd, &client->reattach.memfds, node) {
        Colld__Region region = COLLD__REGION__INIT;
        region.id = memfd->region;
        region.bytes = memfd->bytes;
        Colld__Rpc message = COLLD__RPC__INIT;
        message.body_case = RPC(RESTORE);
        message.restore = &region;
        if (memfd->refused ||
            !rpc_call_with_fd(fresh, &message, memfd->fd, RPC_TIMEOUT, REPLY(REGION), NULL, err))
            continue;
        if (err->status == COLL_ERR_DAEMON)
            return err->status;
        memfd->refused = true;
    }
    return COLL_OK;
}
