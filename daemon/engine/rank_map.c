#include "base/text.h"
#include "daemon/engine/engine_comm.h"

void roster_describe(const struct roster *roster, uint32_t rank, char *text, size_t size)
{
    text_append(text, size, "rank %u (node %s, pid %u)", rank,
                roster->nodes[roster->placement.node_of[rank]].name, roster->pids[rank]);
}

void roster_describe_call(const struct roster *roster, const struct record *call, char *text,
                          size_t size)
{
    unsigned long long number = call->turn + call->signature.refused;
    if (call->track == COLLECTIVE_TRACK)
        text_append(text, size, "%s #%llu", signature_traits(&call->signature)->name, number);
    else if (track_receives(call->track))
        text_append(text, size, "recv #%llu from rank %u", number, track_peer(call->track));
    else
        text_append(text, size, "send #%llu to rank %u", number, track_peer(call->track));
    text_append(text, size, " on \"%s\"", roster->name);
}
