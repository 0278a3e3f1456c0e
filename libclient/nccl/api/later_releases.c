/*
 * Functions of NCCL 2.31 and 2.32. PyTorch links most of them and cannot be imported if one is
 * missing, whether or not the program uses it.
 */
#include "libclient/nccl/api/export.h"

UNSUPPORTED(ncclAllGatherConfig)
UNSUPPORTED(ncclAllReduceConfig)
UNSUPPORTED(ncclAlltoAllConfig)
UNSUPPORTED(ncclBroadcastConfig)
UNSUPPORTED(ncclGatherConfig)
UNSUPPORTED(ncclGetCftDeviceLeInfo)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclReduceConfig)
UNSUPPORTED(ncclReduceScatterConfig)
UNSUPPORTED(ncclScatterConfig)
UNSUPPORTED(ncclSetEncryption)
