/* NCCL's API, from the library at a given path. It stays loaded. */
#pragma once

#include "libclient/nccl/functions.h"

#define LIBRARY_FUNCTIONS(X)                                                                       \
    X(GetVersion)                                                                                  \
    X(GetErrorString)                                                                              \
    X(GetLastError)                                                                                \
    X(GetUniqueId)                                                                                 \
    X(CommInitRank)                                                                                \
    X(CommDestroy)                                                                                 \
    X(CommRegister)                                                                                \
    X(MemAlloc)                                                                                    \
    X(GroupStart)                                                                                  \
    X(GroupEnd)                                                                                    \
    X(AllReduce)                                                                                   \
    X(AllGather)                                                                                   \
    X(ReduceScatter)                                                                               \
    X(Broadcast)                                                                                   \
    X(Send)                                                                                        \
    X(Recv)

extern struct library {
#define X(name) __typeof__(nccl##name) *(name);
    LIBRARY_FUNCTIONS(X)
#undef X
} nccl;

/* Both end the process on a failure. */
void library_load(const char *path);
void library_require(ncclResult_t result, const char *name);

#define NCCL_CALL(name, ...) library_require(nccl.name(__VA_ARGS__), "nccl" #name)
