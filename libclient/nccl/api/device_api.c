/*
 * The host half of NCCL's device API, whose kernels address peers' memory through NCCL's own
 * structures. colld cannot serve them, but programs that link these names must still load. Teams
 * are described truly: no rank can load from or store to another.
 */
#include "libclient/nccl/api/export.h"

struct nccl_team {
    int size, rank, stride;
};

UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGinBarrierCreateRequirement)
UNSUPPORTED(ncclLLA2ACreateRequirement)
UNSUPPORTED(ncclLsaBarrierCreateRequirement)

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
