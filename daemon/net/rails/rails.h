/*
 * Chooses a libfabric provider and this node's rails, and opens a port on each. The net owns them.
 */
#pragma once

#include "daemon/net/interfaces/interface.h"

struct rail {
    void *context;
    uint32_t index;
    struct link_port *port;
    struct interface interface;
    /* As bits: the rails that this one stands in for, on its interface in the other IP family. */
    uint32_t twins;
    struct fi_info *offer; /* as libfabric lists it */
};

struct rails {
    struct net_info info;
    struct rail of[NET_MAX_RAILS];
    bool use_ip; /* addresses are socket addresses */
};

/* Each port's events get its rail as their context. Leaves nothing open after a failure. */
coll_status rails_open(struct rails *rails, const struct net_options *options,
                       const struct link_events *events, void *context, struct error *err);
void rails_close(struct rails *rails);

/* Opens a port on the rail's NIC, with the back end that suits it. */
coll_status rail_open_port(const struct rail *rail, const struct link_events *events, void *context,
                           struct link_port **port, struct error *err);

/* For an address of any node with this provider. */
struct host rails_host(const struct rails *rails, const struct link_address *address);
void rails_show(const struct rails *rails, const struct link_address *address,
                char text[NET_NAME_BYTES]);
