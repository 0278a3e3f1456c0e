/*
 * NCCL's windows. A window's handle is an address that kernels of its device API read, and colld
 * has none to give.
 */
#include "libclient/nccl/comm/communicator.h"

/* A program may hand a NULL window to its kernels unchecked, so it gets one only if asked. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, UNUSED int flags)
{
    HOLD_OR_RETURN(comm);
    if (!window)
        return result_null("win");
    *window = NULL;
    if (!buffer || !bytes)
        return result_set(ncclInvalidArgument, "%s: buff is NULL or size is 0", __func__);
    if (!variable_number_or("NCCL_WIN_ENABLE", 1))
        return ncclSuccess;
    return result_set(ncclInvalidUsage,
                      "%s: colld has no windows; if the buffer is only for collectives, use "
                      "ncclCommRegister() or set NCCL_WIN_ENABLE=0",
                      __func__);
}
WITH_PROFILING_NAME(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    HOLD_OR_RETURN(comm);
    return window ? result_set(ncclInvalidArgument, "%s: win is not a window", __func__)
                  : ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommWindowDeregister);

/* As NCCL answers where it has no symmetric memory. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, UNUSED ncclWindow_t window, void **pointer)
{
    HOLD_OR_RETURN(comm);
    if (!pointer)
        return result_null("outUserPtr");
    *pointer = NULL;
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclWinGetUserPtr);
