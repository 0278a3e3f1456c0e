#include "proto/release.h"

#include "proto/limits.h"

const struct release this_release = {COLLD_VERSION, CLIENT_PROTOCOL, PEER_PROTOCOL};
