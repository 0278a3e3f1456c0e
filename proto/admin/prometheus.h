/* Converts the daemon's JSON document of metrics to Prometheus's text format. */
#pragma once

#include <jansson.h>
#include <stdio.h>

void prometheus_write(FILE *stream, const json_t *document);
