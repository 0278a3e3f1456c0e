/* Defines functions that functions.h does not declare. */
#pragma once

#include "libclient/nccl/result.h"

#define EXPORTED(type, name, ...)                                                                  \
    __attribute__((visibility("default"))) type name(__VA_ARGS__);                                 \
    WITH_PROFILING_NAME(name);                                                                     \
    type name(__VA_ARGS__)

/* It reads no argument, so it need not declare any. */
#define UNSUPPORTED(name)                                                                          \
    EXPORTED(ncclResult_t, name, void)                                                             \
    {                                                                                              \
        return result_set(ncclInvalidUsage, #name " is not supported by colld");                   \
    }
