/* Which rails lie nearest a device in the node's PCI tree. */
#pragma once

#include "daemon/net/net.h"

struct hwloc_topology;

/* NULL if no rail is a PCI device, or the tree cannot be read. Slow. */
struct hwloc_topology *locality_load(const struct net_info *info);
void locality_free(struct hwloc_topology *topology);

/* As bits: those of `rails` that lie nearest a PCI device, or all if none does. Takes NULL. */
uint32_t locality_nearest(struct hwloc_topology *topology, const struct net_info *info,
                          uint32_t rails, const char *pci_address);

/* Keeps the calling thread to those of its cores that are near the rail, if any are. Takes NULL. */
void locality_bind(struct hwloc_topology *topology, const struct net_rail *rail);
