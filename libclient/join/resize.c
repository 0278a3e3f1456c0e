#include "libclient/join/resize.h"

#include "libclient/client/options.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"
#include "libclient/join/join.h"
#include "libclient/join/params.h"

#include <collclient_private.h>

#define FIRST_OPTIONS_SIZE (offsetof(coll_shrink_options, timeout_ms) + sizeof(uint64_t))

coll_status shrink_read(const coll_shrink_options *given, coll_shrink_options *options,
                        struct error *err)
{
    if (options_read(options, sizeof *options, FIRST_OPTIONS_SIZE, given, "options", err))
        return err->status;
    if (options->flags & ~(COLL_ALLOW_MINORITY | COMM_CHANNELS) || options->reserved)
        return error_set(err, COLL_ERR_INVALID, "options->flags %#x or ->reserved is unknown",
                         options->flags);
    if (options->exclude_count > MAX_RANKS || (options->exclude_count && !options->exclude))
        return error_set(err, COLL_ERR_INVALID, "options->exclude does not hold %zu ranks",
                         options->exclude_count);
    return COLL_OK;
}

coll_status comm_shrink(struct coll_comm *comm, const coll_shrink_options *options, bool for_repair,
                        struct coll_comm **survivors, struct error *err)
{
    if (comm_is_orphaned(comm))
        return comm_verdict(comm, err);
    Colld__Shrink shrink = COLLD__SHRINK__INIT;
    shrink.handle = comm->handle;
    shrink.n_exclude = options->exclude_count;
    shrink.exclude = (uint32_t *)options->exclude;
    shrink.allow_minority = (options->flags & COLL_ALLOW_MINORITY) != 0;
    struct join_params params = comm->params;
    struct join_mode join_mode = {.shrink = &shrink, .persists = comm->reattaches};
    if (for_repair) {
        params.options.device = COLL_HOST;
        join_mode.cancelled = &comm->failure.ends_repair;
    }
    if (options->flags & COMM_CHANNELS)
        params.options.flags =
            (params.options.flags & ~COMM_CHANNELS) | (options->flags & COMM_CHANNELS);
    uint64_t *timeout_ms = &params.options.join_timeout_ms;
    *timeout_ms = shrink_timeout_ms(comm, options);
    uint64_t deadline = deadline_after(*timeout_ms);
    /* A rank or a node that is lost while the survivors form calls for another round. */
    while (comm_join(comm->client, &params, join_mode, survivors, err)) {
        uint64_t now = clock_now();
        if (comm_is_orphaned(comm))
            return comm_verdict(comm, err);
        if (err->status != COLL_ERR_PEER_LOST || now >= deadline)
            return err->status;
        *timeout_ms = divide_up(deadline - now, MILLISECOND);
    }
    return COLL_OK;
}

coll_status coll_comm_shrink(coll_comm *comm, const coll_shrink_options *given,
                             coll_comm **survivors)
{
    if (!survivors)
        return last_error_null("coll_comm_shrink", "survivors");
    if (comm_check(comm, "coll_comm_shrink"))
        return COLL_ERR_INVALID;
    *survivors = NULL;
    struct error err;
    coll_shrink_options options;
    if (shrink_read(given, &options, &err) || comm_shrink(comm, &options, false, survivors, &err))
        return last_error_publish(&err);
    return COLL_OK;
}

coll_status coll_comm_grow(coll_comm *comm, const char *name, int spares,
                           const coll_comm_options *options, coll_comm **grown)
{
    if (!grown)
        return last_error_null("coll_comm_grow", "grown");
    if (comm_check(comm, "coll_comm_grow"))
        return COLL_ERR_INVALID;
    *grown = NULL;
    if (spares < 1 || spares > MAX_RANKS)
        return last_error_set(COLL_ERR_INVALID, "spares is %d, not from 1 to %d", spares,
                              MAX_RANKS);
    struct error err;
    if (shm_halted(&comm->shm))
        return coll_comm_error(comm);
    struct join_params params;
    coll_comm_options inherited = comm->params.options;
    inherited.token = comm->params.token;
    inherited.description = comm->params.description;
    if (join_params_init(&params, options ? options : &inherited, &err) ||
        join_params_address(&params, name, &err))
        return last_error_publish(&err);
    if (!options) /* whatever COLL_ORDER says by now */
        params.options.flags = inherited.flags;
    memcpy(params.job, comm->params.job, sizeof params.job);
    params.options.global_ranks = NULL; /* The daemon passes on the parent's. */
    params.rank = (int)comm->rank;
    params.size = (int)comm->size + spares;
    struct join_mode join_mode = {.vacancies = (uint32_t)spares,
                                  .parent = comm_handle(comm),
                                  .persists = comm->reattaches,
                                  .launch = comm->id};
    return comm_join(comm->client, &params, join_mode, grown, &err) ? last_error_publish(&err)
                                                                    : COLL_OK;
}
