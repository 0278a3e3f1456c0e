/* Serves the metrics at /metrics, on the control loop. */
#pragma once

#include "base/fault.h"

coll_status http_open(const char *address, struct fault *fault);
void http_close(void);
