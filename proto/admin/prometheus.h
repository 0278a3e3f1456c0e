/* The daemon's document of metrics, in Prometheus's text format. */
#pragma once

#include <jansson.h>
#include <stdio.h>

void prometheus_write(FILE *stream, const json_t *document);
