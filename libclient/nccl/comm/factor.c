#include "libclient/nccl/comm/factor.h"

#include <string.h>

struct factor {
    struct list node;
    ncclRedOp_t op;
    coll_dtype dtype;
    struct scalar scalar;
};

ncclResult_t type_translate(ncclDataType_t type, coll_dtype *dtype, const char *function)
{
    static const coll_dtype dtypes[ncclNumTypes] = {
        [ncclInt8] = COLL_INT8,
        [ncclUint8] = COLL_UINT8,
        [ncclInt32] = COLL_INT32,
        [ncclUint32] = COLL_UINT32,
        [ncclInt64] = COLL_INT64,
        [ncclUint64] = COLL_UINT64,
        [ncclFloat16] = COLL_FLOAT16,
        [ncclFloat32] = COLL_FLOAT32,
        [ncclFloat64] = COLL_FLOAT64,
        [ncclBfloat16] = COLL_BFLOAT16,
        [ncclFloat8e4m3] = COLL_FLOAT8_E4M3,
        [ncclFloat8e5m2] = COLL_FLOAT8_E5M2,
    };
    if ((unsigned)type >= ncclNumTypes)
        return result_set(ncclInvalidArgument, "%s: %d is not a data type", function, (int)type);
    *dtype = dtypes[type];
    return ncclSuccess;
}

/* The communicator's lock is held. */
static struct factor *factor_find(ncclComm_t comm, ncclRedOp_t op, const char *function)
{
    list_for_each(struct factor, factor, &comm->factors, node)
        if (factor->op == op)
            return factor;
    result_explain("%s: op %d was not created for this communicator, or has been destroyed",
                   function, (int)op);
    return NULL;
}

ncclResult_t factor_read(ncclComm_t comm, ncclRedOp_t op, coll_dtype dtype, struct scalar *scalar,
                         const char *function)
{
    pthread_mutex_lock(&comm->lock);
    const struct factor *factor = factor_find(comm, op, function);
    bool fits = factor && factor->dtype == dtype;
    if (fits)
        *scalar = factor->scalar;
    else if (factor)
        result_explain("%s: the op was created for %s, not %s", function,
                       coll_dtype_name(factor->dtype), coll_dtype_name(dtype));
    pthread_mutex_unlock(&comm->lock);
    return fits ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    static atomic_uint serial; /* so that a stale op, or another communicator's, is not found */
    HOLD_OR_RETURN(comm);
    coll_dtype dtype;
    if (!op || !scalar)
        return result_null("op or scalar");
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return result_set(ncclInvalidArgument, "%s: %d is not a residence", __func__, residence);
    if (type_translate(type, &dtype, __func__))
        return ncclInvalidArgument;
    struct factor *factor = calloc(1, sizeof *factor);
    if (!factor)
        return result_no_memory();
    factor->dtype = dtype;
    if (residence == ncclScalarDevice)
        factor->scalar.address = scalar;
    else
        memcpy(&factor->scalar.value, scalar, coll_dtype_size(dtype));
    *op = factor->op = (ncclRedOp_t)(ncclNumOps + serial++ % (ncclMaxRedOp - ncclNumOps));
    pthread_mutex_lock(&comm->lock);
    list_append(&comm->factors, &factor->node);
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    HOLD_OR_RETURN(comm);
    pthread_mutex_lock(&comm->lock);
    CLEANUP(free_pointer) struct factor *factor = factor_find(comm, op, __func__);
    if (factor)
        list_remove(&factor->node);
    pthread_mutex_unlock(&comm->lock);
    return factor ? ncclSuccess : ncclInvalidArgument;
}
WITH_PROFILING_NAME(ncclRedOpDestroy);
