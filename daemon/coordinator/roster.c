#include "daemon/coordinator/roster.h"

struct roster *roster_new(const struct joiner *joiners, uint32_t size)
{
    struct roster *roster = malloc(sizeof *roster + size * sizeof *roster->holders);
    if (!roster)
        return NULL;
    roster->size = size;
    for (uint32_t rank = 0; rank < size; rank++)
        roster->holders[rank] = joiner_holder(&joiners[rank]);
    return roster;
}

bool roster_includes(const struct roster *roster, struct holder process, uint32_t likely_rank)
{
    for (uint32_t i = 0; i < roster->size; i++) {
        const struct holder *holder = &roster->holders[(likely_rank + i) % roster->size];
        if (holder->daemon == process.daemon && holder->pid == process.pid)
            return true;
    }
    return false;
}
