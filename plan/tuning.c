#include "plan/tuning.h"

#include "base/text.h"

#define SWITCH_DEFAULT(constant, name, fallback) fallback,
#define SWITCH_NAME(constant, name, fallback) #name,

const struct tuning default_tuning = {{SWITCH_POINTS(SWITCH_DEFAULT)}};
const char *const switch_names[SWITCH_COUNT] = {SWITCH_POINTS(SWITCH_NAME)};

void tuning_complete(struct tuning *tuning, const uint64_t *from, size_t count)
{
    for (size_t point = 0; point < min_u64(count, SWITCH_COUNT); point++)
        if (!tuning->from[point])
            tuning->from[point] = from[point];
}

static bool tuning_parse_item(struct tuning *tuning, char *item)
{
    const char *name = strsep(&item, "=");
    for (int point = 0; item && point < SWITCH_COUNT; point++)
        if (!strcmp(name, switch_names[point]))
            return text_to_number(item, SWITCH_NEVER, &tuning->from[point]) && tuning->from[point];
    return false;
}

coll_status tuning_parse(struct tuning *tuning, const char *text, struct error *err)
{
    CLEANUP(free_pointer) char *list = strdup(text);
    if (!list)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    for (char *rest = *list ? list : NULL, *item; (item = strsep(&rest, ","));) {
        char shown[64], known[256] = "";
        text_escape(shown, sizeof shown, item);
        if (tuning_parse_item(tuning, item))
            continue;
        for (int point = 0; point < SWITCH_COUNT; point++)
            text_append(known, sizeof known, "%s%s", point ? ", " : "", switch_names[point]);
        return error_set(err, COLL_ERR_INVALID,
                         "tuning takes NAME=BYTES, from 1 to 2^50, not \"%s\"; the names are %s",
                         shown, known);
    }
    return COLL_OK;
}

enum switch_point switch_between_nodes(enum collective collective)
{
    if (collective == COLLECTIVE_ALLREDUCE || collective == COLLECTIVE_REDUCE)
        return SWITCH_LARGE_REDUCE;
    return collective == COLLECTIVE_BROADCAST ? SWITCH_LARGE_BROADCAST : SWITCH_LARGE_EXCHANGE;
}

uint64_t switch_measure(enum switch_point point, const struct call_size *call)
{
    const struct collective_traits *traits = &collective_traits[call->collective];
    uint64_t bytes = call->block_bytes;
    switch (point) {
    case SWITCH_LARGE_REDUCE:
        /* Two nodes gain little by dividing the work: only that results travel narrow. */
        return bytes /
               (call->collective == COLLECTIVE_ALLREDUCE && call->nodes == 2 ? 8 : call->nodes);
    case SWITCH_LARGE_BROADCAST:
        return bytes / call->nodes;
    case SWITCH_LARGE_EXCHANGE: { /* from one node to one other */
        uint64_t members = divide_up(call->ranks, call->nodes);
        bool pairs = traits->per_rank[SIDE_INPUT] && traits->per_rank[SIDE_OUTPUT];
        return bytes * members * (pairs ? members : 1);
    }
    case SWITCH_LARGE_POST: /* roughly the extra bytes that a rank reads if each reduces all */
        return call->ranks > 2 ? bytes * (call->ranks - 2) : bytes / 4;
    case SWITCH_SINGLE_COPY:
        return bytes;
    case SWITCH_LARGE_OUTPUT:
        return traits->per_rank[SIDE_OUTPUT] ? bytes * call->ranks : bytes;
    default: /* the larger buffer */
        return traits->per_rank[SIDE_INPUT] || traits->per_rank[SIDE_OUTPUT] ? bytes * call->ranks
                                                                             : bytes;
    }
}
