/* One path of a session, and the record of how it fared. peer.c decides what follows. */
#include "daemon/net/protocol/state.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

void paths_clear(struct peer *peer)
{
    memset(peer->paths, 0, peer->path_count * sizeof(peer->paths[0]));
    peer->path_count = 0;
}

void path_init(struct path *path, struct peer *peer, struct rail *rail, uint8_t far_rail,
               uint32_t megabits)
{
    *path = (struct path){.peer = peer, .rail = rail, .far_rail = far_rail, .megabits = megabits};
    list_init(&path->writes);
    peer->path_count = max_u64(peer->path_count, (uint64_t)(path - peer->paths) + 1);
}

void path_connect(struct path *path)
{
    struct peer *peer = path->peer;
    struct net *net = peer->net;
    struct private_data private_data = {.version = WIRE_VERSION,
                                        .id = net->profile.id,
                                        .session = peer->session,
                                        .megabits = path->megabits,
                                        .rail = (uint8_t)path->rail->index};
    memcpy(private_data.auth_token, peer->profile.auth_token, sizeof(private_data.auth_token));
    uint8_t encoded[LINK_PRIVATE_DATA_BYTES];
    private_data_encode(&private_data, encoded);

    path->state = NET_PATH_TRYING;
    path->link = net->link->connect(path->rail->port, &peer->profile.rails[path->far_rail].address,
                                    encoded, path);
    peer->link_count++;
    if (!path->link)
        path_mark_down(path, "this daemon ran out of memory", REFUSAL_NONE);
}

void path_cut(struct path *path, const char *why)
{
    if (path->link)
        path->peer->net->link->cut(path->link, why);
}

void path_mark_down(struct path *path, const char *why, uint8_t refusal)
{
    if (refusal == REFUSAL_AUTH_TOKEN)
        why = "it refused our auth token; its daemon may have restarted";
    else if (refusal == REFUSAL_VERSION)
        why = "it speaks another version of the link protocol";
    else if (refusal == REFUSAL_BUSY)
        why = "it answered that it is busy";
    snprintf(path->why, sizeof(path->why), "%s", why);
    if (path->state == NET_PATH_UP)
        path->state = NET_PATH_ENDED;
    else
        path->state = refusal ? NET_PATH_REFUSED : NET_PATH_UNANSWERED;
    path->link = NULL;
    path->peer->link_count--;
}

static void path_describe(const struct path *path, struct net_path *shown)
{
    const struct peer *peer = path->peer;
    *shown = (struct net_path){
        .state = path->state, .rail = path->rail->index, .bytes_written = path->bytes_written};
    rails_show(&peer->net->rails, &peer->profile.rails[path->far_rail].address, shown->address);
    snprintf(shown->why, sizeof(shown->why), "%s",
             path->state == NET_PATH_NO_ROUTE ? "no rail of this node leads there" : path->why);
}

/* Appends what became of each path. */
void paths_explain(const struct peer *peer, char *text, size_t size)
{
    const char *separator = "";
    for (uint32_t i = 0; i < peer->path_count; i++) {
        struct net_path path;
        if (!peer->paths[i].peer || peer->paths[i].state == NET_PATH_SPARE)
            continue;
        path_describe(&peer->paths[i], &path);
        text_append(text, size, "%s%s (%s", separator, path.why, path.address);
        if (path.state != NET_PATH_NO_ROUTE)
            text_append(text, size, " from %s", peer->net->rails.info.rails[path.rail].name);
        text_append(text, size, ")");
        separator = "; ";
    }
}

uint32_t net_comm_paths(const struct net_comm *net_comm, uint32_t node,
                        struct net_path paths[NET_MAX_RAILS])
{
    const struct peer *peer = node < net_comm->node_count ? net_comm->comm_peers[node].peer : NULL;
    uint32_t count = 0;
    for (uint32_t i = 0; peer && i < peer->path_count; i++)
        if (peer->paths[i].peer)
            path_describe(&peer->paths[i], &paths[count++]);
    return count;
}
