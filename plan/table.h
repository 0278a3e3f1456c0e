/* Which algorithm runs between nodes. */
#pragma once

#include "base/util.h"

/* NODE_BANDWIDTH from so many bytes per node on. A communicator uses its coordinator's table. */
struct node_table {
    uint64_t reduce_from, broadcast_from;
};

#define NODE_TABLE_DEFAULT ((struct node_table){32 * KIB, 512 * KIB})
