/* Serves the metrics at /metrics, on the control loop. */
#pragma once

#include "base/error.h"

/* Whether this colld can. http_open() asks it too. */
coll_status http_load(struct error *err);
coll_status http_open(const char *address, struct error *err);
void http_close(void);
