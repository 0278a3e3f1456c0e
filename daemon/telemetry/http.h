/* Serves the metrics to Prometheus at /metrics, on the control loop. */
#pragma once

#include "base/error.h"

/* Loads libmicrohttpd, to find out whether this colld can serve. http_open() does so too. */
coll_status http_load(struct error *err);
coll_status http_open(const char *address, struct error *err);
void http_close(void);
