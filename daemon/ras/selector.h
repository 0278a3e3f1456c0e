/* How a user of colld-ctl picks communicators: by name, description, job, or id in hexadecimal. */
#pragma once

#include "daemon/comm/communicator.h"

#define ID_TEXT_SIZE 17

const char *id_format(char text[ID_TEXT_SIZE], uint64_t id);

/* Whether the selector is one of these. An empty one selects all. */
bool selector_matches(const char *selector, const char *name, const struct labels *labels,
                      uint64_t id);

static inline bool selector_picks(const char *selector, const struct communicator *communicator)
{
    return selector_matches(selector, communicator->name, &communicator->labels,
                            communicator->rank_map.id);
}
