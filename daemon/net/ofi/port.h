/* The two back ends that implement link.h on libfabric. A port is freed by its close() function. */
#pragma once

#include "daemon/net/link.h"

struct fi_info;

/* These open a port on an FI_EP_MSG and on an FI_EP_RDM endpoint. They copy info. */
typedef coll_status link_opener(const struct fi_info *info, const struct link_events *events,
                                void *context, struct link_port **port, struct error *err);
link_opener connected_open, connectionless_open;
