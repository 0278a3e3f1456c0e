/*
 * Opens the daemon's one net (daemon/net) when a job or a ping first needs it. The worker thread
 * opens it, and the engine then owns it. These functions are for the control loop, which keeps
 * copies of the net's address and description.
 *
 * If the node's NICs have changed, the next waiter gets a new net. Its address differs, so that
 * happens only while nothing holds the old one.
 */
#pragma once

#include "daemon/config/config.h"
#include "daemon/net/net.h"

#include <protobuf-c/protobuf-c.h>

struct network_waiter {
    struct list node; /* remove it to stop waiting */
    void (*done)(struct network_waiter *waiter, const struct error *err); /* NULL if it is open */
};

/* Part of whatever has told another node the net's address, or has a net comm. Starts as zeros. */
struct network_hold {
    bool held;
};

/* Both may be repeated. */
void network_hold(struct network_hold *hold);
void network_release(struct network_hold *hold);

/* done() runs once, and at once if the net is open and current. After a failure, the next waiter
 * tries anew. */
void network_await(struct network_waiter *waiter,
                   void (*done)(struct network_waiter *, const struct error *));

/* NULL until it is open. */
const struct net_address *network_address(void);
const struct net_info *network_info(void);
struct net *network_net(void); /* for what any thread may do with it, while it is held */

/* After a reload. */
void network_apply_settings(void);

/* Why the last attempt to open it failed, or NULL. */
const char *network_error(void);

/* The net must be open. Why GPU data is staged through host memory, or NULL if it need not be. */
const char *network_gpu_obstacle(bool with_last_attempt);
void network_note_gpu_attempt(const char *why); /* it failed, or "" */

/* The options point into the settings. `on_loopback` is whether the daemon listens there. */
struct net_options network_options(const struct config *config, bool on_loopback);

/* Formats the first rail of another node's net address. The net must be open. */
const char *network_show(const struct net_address *net_address, char text[NET_NAME_BYTES]);

/* On a control connection, a net address travels without its final zeros. */
ProtobufCBinaryData net_address_to_wire(const struct net_address *net_address);
bool net_address_from_wire(struct net_address *net_address, const ProtobufCBinaryData *wire);
