/*
 * Translates NCCL's data types, and keeps the scalars of its pre-multiplied sums. A communicator
 * owns those, and its lock guards them.
 */
#pragma once

#include "libclient/nccl/comm/communicator.h"

struct scalar {
    const void *address; /* to read when the operation runs; else NULL */
    uint64_t value;
};

static inline const void *scalar_address(const struct scalar *scalar)
{
    return scalar->address ? scalar->address : &scalar->value;
}

ncclResult_t type_translate(ncclDataType_t type, coll_dtype *dtype, const char *function);

/* The scalar of an op from ncclRedOpCreatePreMulSum(). */
ncclResult_t factor_read(ncclComm_t comm, ncclRedOp_t op, coll_dtype dtype, struct scalar *scalar,
                         const char *function);
