/* What this build tells others about itself. It is an object so that a test can link another. */
#pragma once

#include <stdint.h>

struct release {
    const char *version;
    uint32_t client_protocol, peer_protocol;
};

extern const struct release this_release;
