/* How a user of colld-ctl picks communicators: by name, or by id in hexadecimal. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define ID_TEXT_SIZE 17

const char *id_format(char text[ID_TEXT_SIZE], uint64_t id);

/* Whether the selector is that name or that id. An empty one selects all. */
bool selector_matches(const char *selector, const char *name, uint64_t id);
