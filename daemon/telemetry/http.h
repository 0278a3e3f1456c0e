/* Serves the metrics to Prometheus at /metrics, on the control loop. */
#pragma once

#include "daemon/core/listener.h"

/* Loads libmicrohttpd, to find out whether this colld can serve. http_open() does so too. */
coll_status http_load(struct error *err);

/* Takes the listening socket, or makes one if that is -1. */
coll_status http_open(const char *address, int socket, struct error *err);
const struct listener *http_listener(void); /* or NULL */
void http_close(void);
