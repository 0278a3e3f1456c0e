/*
 * What the kernel says of this node's NICs, whether or not libfabric offers them. It keeps no state
 * and does not load libfabric, so any thread may call it.
 */
#pragma once

#include "base/util.h"

struct rdma_ports {
    char active[64]; /* the device of the first active port, or empty */
    char idle[64];   /* the same for a port that is not */
    uint64_t digest; /* of all names and states */
};

struct rdma_ports hardware_rdma_ports(void);

/* Changes when an interface or an RDMA port comes up or goes down, or an address changes. */
uint64_t hardware_digest(void);
