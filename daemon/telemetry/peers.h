/*
 * The other nodes that this daemon works with, and its network to them, for `colld-ctl status` and
 * `colld-ctl topology`. It runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

/* The nodes with a control connection to this one, and then the other nodes of the asker's jobs. */
json_t *peers_describe(const struct session *asker);

/* Until the network is open, these give JSON's null and NULL. */
json_t *peers_describe_network(void);
const char *peers_provider(void);
