/* Which rails lie nearest a device in the node's PCI tree. */
#pragma once

#include "daemon/net/net.h"

struct hwloc_topology;

/* NULL if the rails leave no choice, or the tree cannot be read. Slow. */
struct hwloc_topology *locality_load(const struct net_info *info);
void locality_free(struct hwloc_topology *topology);

/* As net_rails_near(). Takes NULL. */
uint32_t locality_nearest(struct hwloc_topology *topology, const struct net_info *info,
                          const char *pci_address);
