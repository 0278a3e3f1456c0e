/* NCCL's registry of its own tuning parameters, which is empty here. */
#include "libclient/nccl/api/export.h"

/* It reads no argument, so it need not declare any. */
#define FINDS_NO_PARAMETER(name)                                                                   \
    EXPORTED(ncclResult_t, name, void)                                                             \
    {                                                                                              \
        return result_set(ncclInvalidArgument, #name ": colld has none of NCCL's parameters");     \
    }

FINDS_NO_PARAMETER(ncclParamBind)
FINDS_NO_PARAMETER(ncclParamGet)
FINDS_NO_PARAMETER(ncclParamGetI8)
FINDS_NO_PARAMETER(ncclParamGetI16)
FINDS_NO_PARAMETER(ncclParamGetI32)
FINDS_NO_PARAMETER(ncclParamGetI64)
FINDS_NO_PARAMETER(ncclParamGetU8)
FINDS_NO_PARAMETER(ncclParamGetU16)
FINDS_NO_PARAMETER(ncclParamGetU32)
FINDS_NO_PARAMETER(ncclParamGetU64)
FINDS_NO_PARAMETER(ncclParamGetStr)
FINDS_NO_PARAMETER(ncclParamGetParameter)

EXPORTED(ncclResult_t, ncclParamGetAllParameterKeys, const char ***table, int *length)
{
    static const char *none[1];
    if (!table || !length)
        return result_null("table or tableLen");
    *table = none;
    *length = 0;
    return ncclSuccess;
}

EXPORTED(void, ncclParamDumpAll, void)
{
}
