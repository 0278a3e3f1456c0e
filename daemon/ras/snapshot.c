#include "daemon/ras/snapshot.h"

#include "daemon/core/json.h"
#include "daemon/telemetry/status.h"

const char *id_format(char text[ID_TEXT_SIZE], uint64_t id)
{
    snprintf(text, ID_TEXT_SIZE, "%016llx", (unsigned long long)id);
    return text;
}

bool selector_matches(const char *selector, const char *name, uint64_t id)
{
    char text[ID_TEXT_SIZE];
    return !*selector || !strcmp(selector, name) || (id && !strcmp(selector, id_format(text, id)));
}

static void chart_copy_calls(struct chart_rank *rank, const struct board *board, uint32_t member,
                             uint64_t wanted)
{
    const struct desk *desk = &board->desks[member];
    uint64_t calls = atomic_load(&desk->calls);
    for (uint64_t index = calls - min_u64(calls, wanted); index != calls; index++) {
        struct record record =
            *(const volatile struct record *)&desk->history[index % BOARD_HISTORY];
        if (record.turn && record.signature.collective < COLLECTIVE_COUNT &&
            record.track < track_count(board->size))
            rank->calls[rank->count++] = (struct chart_call){
                record, board_turn_under_way(board, member, record.track) != record.turn};
    }
}

struct chart *chart_take(const struct communicator *communicator, uint32_t most_calls)
{
    const struct roster *roster = &communicator->roster;
    uint32_t members = roster->board.members;
    uint64_t wanted[MAX_LOCAL_RANKS], total = 0;
    for (uint32_t member = 0; member < members; member++)
        total += wanted[member] = min_u64(atomic_load(&roster->board.desks[member].calls),
                                          min_u64(most_calls, BOARD_HISTORY));
    size_t bytes = sizeof(struct chart) + members * sizeof(struct chart_rank) +
                   total * sizeof(struct chart_call);
    struct chart *chart = malloc(bytes);
    if (!chart)
        return NULL;
    *chart = (struct chart){.bytes = bytes,
                            .id = roster->id,
                            .user = communicator->user,
                            .size = roster->placement.size,
                            .node_count = roster->placement.node_count,
                            .members = members,
                            .started = communicator->started,
                            .troubled = communicator->fault.status,
                            .fault = communicator->fault};
    memcpy(chart->name, communicator->name, sizeof chart->name);
    struct chart_call *room = (void *)(chart->ranks + members);
    for (uint32_t member = 0; member < members; room += wanted[member++]) {
        uint32_t rank = roster_rank(roster, member);
        chart->ranks[member] = (struct chart_rank){.rank = rank,
                                                   .pid = roster->pids[rank],
                                                   .left = !communicator->memberships[member],
                                                   .died = communicator->notes.died[member],
                                                   .calls = room};
        chart->troubled |= chart->ranks[member].died;
        chart_copy_calls(&chart->ranks[member], &roster->board, member, wanted[member]);
    }
    return chart;
}

static json_t *json_count_if(bool known, uint64_t value)
{
    return known ? json_integer(json_count(value)) : json_null();
}

json_t *chart_describe_call(const struct record *record)
{
    const struct signature *signature = &record->signature;
    const struct collective_traits *traits = signature_traits(signature);
    bool transfer = record->track != COLLECTIVE_TRACK;
    const char *direction = track_receives(record->track) ? "recv" : "send";
    return json_pack(
        "{s:s, s:I, s:I, s:s?, s:s?, s:o, s:o, s:s?}", "collective",
        transfer ? direction : traits->name, "number",
        json_count(record->turn + signature->refused), "count", json_count(signature->count),
        "type", dtype_name(signature->dtype), "op", traits->reduces ? op_name(signature->op) : NULL,
        "root", json_count_if(!transfer && collective_is_rooted(traits), signature->root), "peer",
        json_count_if(transfer, track_peer(record->track)), "lane", status_lane_name(record->lane));
}

static json_t *chart_describe_rank(const struct chart_rank *rank, uint32_t most_calls)
{
    json_t *calls = json_array();
    for (uint64_t i = rank->count - min_u64(rank->count, most_calls); i < rank->count; i++) {
        json_t *call = chart_describe_call(&rank->calls[i].record);
        json_object_set_new(call, "finished", json_boolean(rank->calls[i].finished));
        json_array_append_new(calls, call);
    }
    return json_pack("{s:I, s:I, s:b, s:b, s:o}", "rank", json_count(rank->rank), "pid",
                     json_count(rank->pid), "left", rank->left, "died", rank->died, "calls", calls);
}

static const char *chart_state(const struct chart *chart)
{
    if (chart->fault.status)
        return "failed";
    if (chart->ended)
        return "ended";
    return chart->started ? "running" : "forming";
}

json_t *chart_describe(const struct chart *chart, uint32_t most_calls)
{
    json_t *ranks = json_array();
    for (uint32_t member = 0; member < chart->members; member++)
        json_array_append_new(ranks, chart_describe_rank(&chart->ranks[member], most_calls));
    char id[ID_TEXT_SIZE], daemon[ID_TEXT_SIZE];
    return json_pack("{s:o, s:s, s:I, s:I, s:I, s:s, s:o, s:o, s:s, s:s, s:o}", "name",
                     json_text(chart->name), "id", id_format(id, chart->id), "user",
                     json_count(chart->user), "size", json_count(chart->size), "nodes",
                     json_count(chart->node_count), "state", chart_state(chart), "error",
                     json_text(chart->fault.status ? chart->fault.text : NULL), "ended_seconds_ago",
                     json_count_if(chart->ended, (clock_now() - chart->ended) / SECOND), "node",
                     service.node, "daemon", id_format(daemon, service.id), "ranks", ranks);
}
