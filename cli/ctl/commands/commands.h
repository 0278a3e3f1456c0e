/* The commands of this folder. Each is defined in the file of its name. */
#pragma once

#include "cli/ctl/common/command.h"

extern const struct command abort_command;
extern const struct command drain_command;
extern const struct command keygen_command;
extern const struct command metrics_command;
extern const struct command ping_command;
extern const struct command status_command;
extern const struct command top_command;
extern const struct command topology_command;
extern const struct command trace_command;
extern const struct command upgrade_command;
