/* `colld-ctl doctor`: makes two RAS queries some time apart, and prints their diagnosis. */
#pragma once

#include "cli/ctl/common/command.h"

extern const struct command doctor_command;
