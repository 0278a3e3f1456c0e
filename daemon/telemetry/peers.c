#include "daemon/telemetry/peers.h"

#include "daemon/comm/communicator.h"
#include "daemon/core/json.h"

static void peer_append(json_t *all, json_t *names, const char *name, const char *address,
                        const char *role)
{
    json_object_set_new(names, name, json_true());
    json_array_append_new(
        all, json_pack("{s:s, s:s, s:s}", "node", name, "address", address, "role", role));
}

json_t *peers_describe(const struct session *asker)
{
    json_t *all = json_array(), *names = json_object();
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        if (conn->authenticated && conn->daemon != service.id && conn->handler->role)
            peer_append(all, names, conn->name, conn->address, conn->handler->role);
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        const struct rank_map *rank_map = &communicator->rank_map;
        bool shown = network_info() && session_may_see(asker, communicator->user);
        char address[NET_NAME_BYTES];
        for (uint32_t node = 0; shown && node < rank_map->placement.node_count; node++)
            if (node != rank_map->self && !json_object_get(names, rank_map->nodes[node].name))
                peer_append(all, names, rank_map->nodes[node].name,
                            network_show(&rank_map->net_addresses[node], address), "partner");
    }
    json_decref(names);
    return all;
}

const char *peers_provider(void)
{
    return network_info() ? network_info()->provider : NULL;
}

json_t *peers_describe_network(void)
{
    const struct net_info *info = network_info();
    if (!info)
        return json_null();
    json_t *rails = json_array();
    for (uint32_t i = 0; i < info->rail_count; i++) {
        const struct net_rail *rail = &info->rails[i];
        json_array_append_new(
            rails, json_pack("{s:o, s:o, s:b, s:I}", "name", json_text(rail->name), "address",
                             json_text(rail->address), "sealed", !rail->trusted, "link_faults",
                             json_count(net_rail_faults(network_net(), i))));
    }
    const char *obstacle = network_gpu_obstacle(true);
    json_t *warnings = json_array();
    if (*info->handicap)
        json_array_append_new(warnings, json_text(info->handicap));
    if (*info->warning)
        json_array_append_new(warnings, json_text(info->warning));
    struct net_path path;
    if (net_find_distrusted_path(network_net(), &path))
        json_array_append_new(warnings,
                              json_sprintf("the path from %s to %s is sealed, since its other end "
                                           "does not list it in `trusted_interfaces`",
                                           info->rails[path.rail].name, path.address));
    return json_pack(
        "{s:o, s:s, s:b, s:s, s:o, s:I, s:I, s:o, s:o}", "libfabric",
        json_sprintf("%u.%u", info->fabric_major, info->fabric_minor), "endpoints",
        info->connected ? "connected" : "connectionless", "gpu_memory", info->gpu_memory,
        "gpu_transfers", obstacle ? "staged" : "direct", "gpu_obstacle", json_text(obstacle),
        "pool_bytes", json_count(net_pooled_bytes(NET_MEMORY_HOST)), "gpu_pool_bytes",
        json_count(net_pooled_bytes(NET_MEMORY_CUDA)), "interfaces", rails, "warnings", warnings);
}
