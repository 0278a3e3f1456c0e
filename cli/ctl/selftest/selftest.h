/*
 * `colld-ctl selftest`: checks this node's CPU kernels and GPUs, and needs no daemon. A broken GPU
 * or driver may hang or abort its process, so the command itself loads no driver, and each GPU gets
 * a child process.
 */
#pragma once

#include "cli/ctl/common/command.h"

extern const struct command selftest_command;
