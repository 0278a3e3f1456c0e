#include "proto/limits.h"
#include "proto/release.h"

const struct release this_release = {"later", CLIENT_PROTOCOL + 1, PEER_PROTOCOL + 1};
