/* Reads a list of TCP ports and ranges, such as "7000, 8000-8009". */
#pragma once

#include <stdbool.h>

bool ports_are_valid(const char *list);
bool ports_include(const char *list, unsigned port);
