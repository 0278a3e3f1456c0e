/* Stands in for a daemon that has a given answer, so that any state can be shown. */
#pragma once

#include "tests/support/shell.h"

/* Runs the script, which must ask $COLLD_SOCKET once, and succeed. */
void canned_run(struct shell *shell, const char *json, const char *script);
