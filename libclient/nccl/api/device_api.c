/*
 * The host half of NCCL's device API, whose kernels address peers' memory through NCCL's own
 * structures. colld cannot serve them, but programs that link these names must still load. Teams
 * are described truly: no rank can load from or store to another.
 */
#include "base/util.h"
#include "libclient/nccl/api/export.h"

#include <string.h>

struct nccl_properties {
    size_t size;
    unsigned magic, version;
    int rank, ranks, device, nvml_device;
    bool has_device_api, has_multimem;
    int gin_type, lsa_teams;
    bool has_host_rma;
    int railed_gin_type;
};

struct nccl_team {
    int size, rank, stride;
};

UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGetLsaDevicePointer)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetMultimemDevicePointer)
UNSUPPORTED(ncclGetPeerDevicePointer)
UNSUPPORTED(ncclGinBarrierCreateRequirement)
UNSUPPORTED(ncclGinInboxA2ACreateRequirement)
UNSUPPORTED(ncclGinOutboxCreateRequirement)
UNSUPPORTED(ncclLLA2ACreateRequirement)
UNSUPPORTED(ncclLsaBarrierCreateRequirement)

/* The one-sided calls need windows too. */
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)

/* Programs ask this before they use any of the above. */
EXPORTED(ncclResult_t, ncclCommQueryProperties, ncclComm_t comm, struct nccl_properties *given)
{
    if (!given)
        return result_null("props");
    if (given->magic != CONFIG_MAGIC)
        return result_set(ncclInvalidUsage, "%s: props needs NCCL_COMM_PROPERTIES_INITIALIZER",
                          __func__);
    struct nccl_properties own = {given->size, given->magic, given->version, .nvml_device = -1};
    ncclResult_t result = ncclCommUserRank(comm, &own.rank);
    if (result || (result = ncclCommCount(comm, &own.ranks)) ||
        (result = ncclCommCuDevice(comm, &own.device)))
        return result;
    own.lsa_teams = own.ranks;
    memcpy(given, &own, min_u64(own.size, sizeof own));
    return ncclSuccess;
}

EXPORTED(int, ncclLLA2ACalcSlots, void)
{
    return result_set(0, "ncclLLA2ACalcSlots is not supported by colld");
}

EXPORTED(struct nccl_team, ncclTeamWorld, ncclComm_t comm)
{
    struct nccl_team team = {.stride = 1};
    if (!ncclCommCount(comm, &team.size))
        ncclCommUserRank(comm, &team.rank);
    return team;
}

EXPORTED(struct nccl_team, ncclTeamLsa, UNUSED ncclComm_t comm)
{
    return (struct nccl_team){.size = 1, .stride = 1};
}

EXPORTED(struct nccl_team, ncclTeamRail, ncclComm_t comm)
{
    return ncclTeamWorld(comm);
}

EXPORTED(int, ncclTeamRankToLsa, UNUSED ncclComm_t comm, struct nccl_team team, int rank)
{
    return (rank - team.rank) * team.stride;
}

EXPORTED(int, ncclTeamRankToWorld, ncclComm_t comm, struct nccl_team team, int rank)
{
    return ncclTeamWorld(comm).rank + ncclTeamRankToLsa(comm, team, rank);
}
