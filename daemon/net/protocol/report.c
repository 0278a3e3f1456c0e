/*
 * What is told of paths, for the log, errors, metrics and colld-ctl. The functions of net.h take
 * the net's lock, and the others need it.
 */
#include "daemon/net/protocol/state.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

static void path_describe(const struct path *path, struct net_path *shown)
{
    const struct peer *peer = path->peer;
    *shown = (struct net_path){.state = path->state,
                               .rail = path->thread->rail->index,
                               .sealed = path->sealed,
                               .bytes_written = path->bytes_written};
    rails_show(&peer->net->rails, &peer->profile.rails[path->far_rail].address, shown->address);
    snprintf(shown->why, sizeof(shown->why), "%s",
             path->state == NET_PATH_NO_ROUTE ? "no rail of this node leads there" : path->why);
}

/* For the log. `why` may be empty. */
void path_note(const struct path *path, const char *what, const char *why)
{
    const struct net *net = path->peer->net;
    struct net_path shown;
    char text[2 * NET_NAME_BYTES + 2 * NET_WHY_BYTES];
    if (!net->note || net->closing || path->peer->departed || list_empty(&path->peer->comm_peers))
        return;
    path_describe(path, &shown);
    snprintf(text, sizeof(text), "the link from %s to %s %s%s",
             net->rails.info.rails[shown.rail].name, shown.address, what, why);
    net->note(text);
}

/* Appends what became of each path. */
void paths_explain(const struct peer *peer, char *text, size_t size)
{
    const char *separator = "";
    list_for_each(struct path, path, &peer->paths, in_peer) {
        struct net_path shown;
        char item[NET_WHY_BYTES + 2 * NET_NAME_BYTES] = "";
        path_describe(path, &shown);
        text_append(item, sizeof(item), "%s (%s", shown.why, shown.address);
        if (shown.state != NET_PATH_NO_ROUTE)
            text_append(item, sizeof(item), " from %s",
                        peer->net->rails.info.rails[shown.rail].name);
        text_append(item, sizeof(item), ")");
        if (shown.state == NET_PATH_SPARE || shown.state == NET_PATH_ENDED || strstr(text, item))
            continue;
        text_append(text, size, "%s%s", separator, item);
        separator = "; ";
    }
}

uint32_t net_comm_paths(const struct net_comm *net_comm, uint32_t node,
                        struct net_path paths[NET_MAX_RAILS])
{
    struct peer *peer =
        node < net_comm->options.node_count ? net_comm->comm_peers[node].peer : NULL;
    uint32_t count = 0;
    if (!peer)
        return 0;
    pthread_mutex_lock(&peer->net->lock);
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (count < NET_MAX_RAILS && (path->state == NET_PATH_UP || !peer_has_twin(path)))
            path_describe(path, &paths[count++]);
    pthread_mutex_unlock(&peer->net->lock);
    return count;
}

/* The counts outlast the paths, which go with their peer. */
void path_count_fault(const struct path *path)
{
    struct net *net = path->peer->net;
    struct net_faulty_path *entry = net->faulty_paths, *end = entry + net->faulty_path_count;
    struct net_path shown;
    path->thread->faults++;
    path_describe(path, &shown);
    while (entry < end && (entry->rail != shown.rail || strcmp(entry->address, shown.address) != 0))
        entry++;
    if (entry == net->faulty_paths + NET_MAX_FAULTY_PATHS)
        return;
    net->faulty_path_count += entry == end;
    entry->rail = shown.rail;
    memcpy(entry->address, shown.address, sizeof(entry->address));
    entry->faults++;
}

uint32_t net_faulty_paths(struct net *net, struct net_faulty_path paths[NET_MAX_FAULTY_PATHS])
{
    pthread_mutex_lock(&net->lock);
    uint32_t count = net->faulty_path_count;
    memcpy(paths, net->faulty_paths, count * sizeof(*paths));
    pthread_mutex_unlock(&net->lock);
    return count;
}

static const struct path *thread_find_sealed_path(const struct progress_thread *thread)
{
    list_for_each(struct path, path, &thread->paths, in_thread)
        if (path->state == NET_PATH_UP && path->sealed)
            return path;
    return NULL;
}

bool net_find_distrusted_path(struct net *net, struct net_path *found)
{
    const struct path *path = NULL;
    pthread_mutex_lock(&net->lock);
    for (uint32_t rail = 0; rail < net->rails.info.rail_count && !path; rail++)
        if (net->rails.info.rails[rail].trusted)
            path = thread_find_sealed_path(&net->threads[rail]);
    if (path)
        path_describe(path, found);
    pthread_mutex_unlock(&net->lock);
    return path;
}
