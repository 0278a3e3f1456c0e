/*
 * Prints the topology in Graphviz's language. Text from the daemon appears only in quoted labels.
 */
#pragma once

#include "cli/ctl/common/output.h"

void topology_draw(const json_t *topology);
