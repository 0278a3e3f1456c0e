#include "daemon/net/rails/locality.h"

#include <hwloc.h>

struct hwloc_topology *locality_load(const struct net_info *info)
{
    hwloc_topology_t topology = NULL;
    bool on_pci = false;
    for (uint32_t i = 0; i < info->rail_count; i++)
        on_pci |= *info->rails[i].pci_address;
    if (!on_pci || hwloc_topology_init(&topology))
        return NULL;
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                           HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (!hwloc_topology_set_type_filter(topology, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL) &&
        !hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE,
                                        HWLOC_TYPE_FILTER_KEEP_ALL) &&
        !hwloc_topology_load(topology))
        return topology;
    hwloc_topology_destroy(topology);
    return NULL;
}

void locality_free(struct hwloc_topology *topology)
{
    if (topology)
        hwloc_topology_destroy(topology);
}

static bool object_lies_under(const struct hwloc_obj *object, const struct hwloc_obj *ancestor)
{
    while (object && object != ancestor)
        object = object->parent;
    return object != NULL;
}

uint32_t locality_nearest(struct hwloc_topology *topology, const struct net_info *info,
                          uint32_t rails, const char *pci_address)
{
    uint32_t near = 0;
    const struct hwloc_obj *above =
        topology && *pci_address ? hwloc_get_pcidev_by_busidstring(topology, pci_address) : NULL;
    for (; above && above->parent && !near; above = above->parent)
        for (uint32_t i = 0; i < info->rail_count; i++)
            if ((rails >> i & 1) &&
                object_lies_under(
                    hwloc_get_pcidev_by_busidstring(topology, info->rails[i].pci_address), above))
                near |= 1U << i;
    return near ? near : rails;
}

void locality_bind(struct hwloc_topology *topology, const struct net_rail *rail)
{
    hwloc_obj_t nic =
        topology ? hwloc_get_pcidev_by_busidstring(topology, rail->pci_address) : NULL;
    hwloc_bitmap_t cores = nic ? hwloc_bitmap_alloc() : NULL;
    if (cores && !hwloc_get_cpubind(topology, cores, HWLOC_CPUBIND_THREAD) &&
        !hwloc_bitmap_and(cores, cores, hwloc_get_non_io_ancestor_obj(topology, nic)->cpuset) &&
        !hwloc_bitmap_iszero(cores))
        hwloc_set_cpubind(topology, cores, HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_free(cores);
}
