#include "daemon/coordinator/repair.h"

#include <stdlib.h>
#include <string.h>

bool repair_request_is_valid(const Colld__Peer__JoinRequest *request)
{
    const Colld__Peer__Repair *repair = request->repair;
    for (size_t rank = 0; rank < repair->n_node_of; rank++)
        if (repair->node_of[rank] >= request->size)
            return false;
    for (size_t i = 0; i < repair->n_exclude; i++)
        if (repair->exclude[i] >= request->size)
            return false;
    return !request->spare && !request->identity && !request->together && !request->part_of &&
           request->rank < request->size &&
           (!repair->n_node_of || repair->n_node_of == request->size);
}

struct repair *repair_new(const Colld__Peer__JoinRequest *request)
{
    struct repair *repair =
        calloc(1, sizeof *repair + request->size * (sizeof *repair->node_of +
                                                    sizeof *repair->roles + 2 * sizeof(bool)));
    if (!repair)
        return NULL;
    repair->size = request->size;
    repair->roles = (uint8_t *)&repair->node_of[repair->size];
    repair->by_survivors.has = (bool *)&repair->roles[repair->size];
    repair->by_orphans.has = &repair->by_survivors.has[repair->size];
    for (size_t rank = 0; rank < request->repair->n_node_of; rank++)
        repair->node_of[rank] = request->repair->node_of[rank];
    return repair;
}

static enum repair_role role_of(const Colld__Peer__Repair *said)
{
    if (said->survivors)
        return ROLE_SURVIVOR;
    if (!said->daemon_exited || said->n_node_of)
        return ROLE_ORPHAN;
    return said->in_doubt ? ROLE_VOTER_IN_DOUBT : ROLE_VOTER;
}

bool repair_admit(struct repair *repair, const Colld__Peer__JoinRequest *request)
{
    const Colld__Peer__Repair *said = request->repair;
    if (said->survivors) {
        if (repair->survivors && repair->survivors != said->survivors)
            return false;
        repair->survivors = said->survivors;
        repair->vacancies = request->vacancies;
        repair->orphans = said->orphans;
    }
    struct exclusion *exclusion = said->survivors ? &repair->by_survivors : &repair->by_orphans;
    for (size_t i = 0; i < said->n_exclude; i++) {
        exclusion->count += !exclusion->has[said->exclude[i]];
        exclusion->has[said->exclude[i]] = true;
    }
    repair->keeps_placement |= said->keeps_placement;
    repair->roles[request->rank] = role_of(said);
    repair->come[role_of(said)]++;
    return true;
}

bool repair_dismiss_orphan(struct repair *repair, uint32_t rank)
{
    if (repair->roles[rank] < ROLE_ORPHAN)
        return false;
    repair->come[repair->roles[rank]]--;
    repair->roles[rank] = ROLE_ABSENT;
    return true;
}

static bool role_has_majority(const struct repair *repair, enum repair_role role)
{
    return 2 * repair->come[role] + (repair->roles[0] == role) > repair->size;
}

bool repair_has_quorum(const struct repair *repair)
{
    if (repair->survivors)
        return repair->come[ROLE_SURVIVOR] >= repair->size - repair->vacancies;
    return role_has_majority(repair, ROLE_VOTER) || role_has_majority(repair, ROLE_VOTER_IN_DOUBT);
}

bool repair_excludes(const struct repair *repair, uint32_t rank)
{
    return repair->survivors ? repair->by_survivors.has[rank]
                             : repair->by_orphans.has[rank] && repair_has_quorum(repair);
}

bool repair_awaits_orphans(const struct repair *repair)
{
    uint32_t come =
        repair->come[ROLE_ORPHAN] + repair->come[ROLE_VOTER] + repair->come[ROLE_VOTER_IN_DOUBT];
    return !repair->impatient &&
           come < (repair->survivors ? repair->orphans : repair->size - repair->by_orphans.count);
}
