/*
 * Reads a file of "name = value" lines into a config. colld has its own reader because INI
 * libraries limit the length of a line, or stop at the first error.
 */
#pragma once

#include "daemon/config/config.h"

/* With only_tuning, any setting that is not a switch point is an error. */
void config_read_file(struct config *config, const char *path, bool only_tuning,
                      struct problems *problems);
