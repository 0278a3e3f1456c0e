#include "daemon/coordinator/repair.h"

#include <stdlib.h>
#include <string.h>

bool repair_request_is_valid(const Colld__Peer__JoinRequest *request)
{
    const Colld__Peer__Repair *repair = request->repair;
    for (size_t rank = 0; rank < repair->n_node_of; rank++)
        if (repair->node_of[rank] >= request->size)
            return false;
    return !request->spare && request->rank < request->size &&
           (!repair->n_node_of || repair->n_node_of == request->size);
}

struct repair *repair_new(const Colld__Peer__JoinRequest *request)
{
    struct repair *repair = calloc(1, sizeof *repair + request->size * sizeof *repair->node_of);
    if (!repair)
        return NULL;
    repair->size = request->size;
    for (size_t rank = 0; rank < request->repair->n_node_of; rank++)
        repair->node_of[rank] = request->repair->node_of[rank];
    return repair;
}

bool repair_admit(struct repair *repair, const Colld__Peer__JoinRequest *request)
{
    const Colld__Peer__Repair *said = request->repair;
    repair->keeps_placement |= said->keeps_placement;
    if (!said->survivors) {
        bool votes = said->daemon_exited && !said->n_node_of;
        repair->orphans_come++;
        repair->votes += votes;
        repair->lowest_votes |= votes && request->rank == 0;
        return true;
    }
    if (repair->survivors && repair->survivors != said->survivors)
        return false;
    repair->survivors = said->survivors;
    repair->vacancies = request->vacancies;
    repair->orphans = said->orphans;
    repair->survivors_come++;
    return true;
}

bool repair_has_quorum(const struct repair *repair)
{
    if (repair->survivors)
        return repair->survivors_come >= repair->size - repair->vacancies;
    return 2 * repair->votes + repair->lowest_votes > repair->size;
}
