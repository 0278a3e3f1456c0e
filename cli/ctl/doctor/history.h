/*
 * `colld-ctl history`: merges the nodes' flight recorder snapshots, and prints each rank's calls.
 */
#pragma once

#include "cli/ctl/common/command.h"

extern const struct command history_command;
