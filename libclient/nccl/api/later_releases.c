/*
 * Functions of NCCL 2.29 to 2.32. PyTorch links most of them and cannot be imported if one is
 * missing, whether or not the program uses it.
 */
#include "libclient/nccl/api/export.h"

UNSUPPORTED(ncclAllGatherConfig)
UNSUPPORTED(ncclAllReduceConfig)
UNSUPPORTED(ncclAlltoAllConfig)
UNSUPPORTED(ncclBroadcastConfig)
UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclCommQueryProperties)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclGatherConfig)
UNSUPPORTED(ncclGetCftDeviceLeInfo)
UNSUPPORTED(ncclGetLsaDevicePointer)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetMultimemDevicePointer)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDevicePointer)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclReduceConfig)
UNSUPPORTED(ncclReduceScatterConfig)
UNSUPPORTED(ncclScatterConfig)
UNSUPPORTED(ncclSetEncryption)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)
