/* NCCL's API, from the library at a given path. It stays loaded. */
#pragma once

#include "libclient/nccl/functions.h"

#include <collclient.h>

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

/* Older releases lack some of these, which are then NULL. */
#define LATER_FUNCTIONS(X) X(CommAbort) X(CommShrink) X(CommGetUniqueId) X(CommGrow)

/* Of colld's C API. They are NULL unless the library is colld's. */
#define COLLD_FUNCTIONS(X)                                                                         \
    X(last_error)                                                                                  \
    X(connect)                                                                                     \
    X(disconnect)                                                                                  \
    X(comm_join)                                                                                   \
    X(comm_join_spare)                                                                             \
    X(comm_repair)                                                                                 \
    X(allreduce)

extern struct library {
#define X(name) __typeof__(nccl##name) *(name);
    LIBRARY_FUNCTIONS(X)
    LATER_FUNCTIONS(X)
#undef X
} nccl;

extern struct colld_library {
#define X(name) __typeof__(coll_##name) *(name);
    COLLD_FUNCTIONS(X)
#undef X
} colld;

/* Both end the process on a failure. */
void library_load(const char *path);
void library_require(ncclResult_t result, const char *name);

#define NCCL_CALL(name, ...) library_require(nccl.name(__VA_ARGS__), "nccl" #name)
