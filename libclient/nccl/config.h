/*
 * What an ncclConfig_t and the environment ask of a new communicator, and the options of
 * libcollclient that follow from that. Any thread may call these.
 */
#pragma once

#include "libclient/nccl/result.h"
#include "proto/limits.h"

struct nccl_config {
    bool blocking;
    uint32_t most_blocks;
    char name[MAX_NAME_BYTES + 1];
};

/* Without a config, it follows `inherited`, or the defaults if that is NULL too. */
ncclResult_t config_read(const ncclConfig_t *given, const struct nccl_config *inherited,
                         struct nccl_config *config);

coll_comm_options config_join_options(const struct nccl_config *config, int device);

/* Returns 0 if COLL_TIMEOUT_MS is to decide. */
uint64_t timeout_unless_set(uint64_t timeout_ms);

/* As NCCL reads its own: the fallback, unless the variable starts with a number. */
long variable_number_or(const char *name, long fallback);
