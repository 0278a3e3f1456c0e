#include "libclient/join/params.h"

#include "base/variable.h"
#include "libclient/client/options.h"
#include "libclient/join/labels.h"
#include "libclient/join/launcher.h"
#include <collclient_private.h>

#define FIRST_OPTIONS_SIZE (offsetof(coll_comm_options, join_timeout_ms) + sizeof(uint64_t))

static coll_status join_params_copy(char field[MAX_NAME_BYTES + 1], const char *text, size_t length,
                                    const char *what, struct error *err)
{
    if (length > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID, "%s must have at most %d bytes", what,
                         MAX_NAME_BYTES);
    memcpy(field, text, length);
    field[length] = '\0';
    return COLL_OK;
}

static coll_status options_default_timeout(coll_comm_options *options, struct error *err)
{
    if (!options->timeout_ms &&
        variable_milliseconds("COLL_TIMEOUT_MS", 1, &options->timeout_ms, err))
        return err->status;
    options->timeout_ms =
        options->timeout_ms ? min_u64(options->timeout_ms, MAX_TIMEOUT_MS) : DEFAULT_TIMEOUT_MS;
    options->join_timeout_ms = options->join_timeout_ms
                                   ? min_u64(options->join_timeout_ms, MAX_TIMEOUT_MS)
                                   : options->timeout_ms;
    return COLL_OK;
}

coll_status join_params_init(struct join_params *params, const coll_comm_options *given,
                             struct error *err)
{
    coll_comm_options *options = &params->options;
    *params = (struct join_params){0};
    bool any_order = false;
    if (options_read(options, sizeof *options, FIRST_OPTIONS_SIZE, given, "options", err) ||
        options_default_timeout(options, err) || variable_order_is_any(&any_order, err) ||
        labels_read(params, err))
        return err->status;
    if (options->flags & ~(SHARED_COMM_FLAGS | COLL_ON_DEVICE | COLL_HOLD_STREAMS |
                           COLL_CLAIM_GLOBAL_RANK | COMM_NO_PEER_ACCESS | COMM_CHANNELS) ||
        options->reserved)
        return error_set(err, COLL_ERR_INVALID, "options->flags %#x or ->reserved is unknown",
                         options->flags);
    if (options->weight > MAX_WEIGHT)
        return error_set(err, COLL_ERR_INVALID, "weight %u is not from 1 to %d", options->weight,
                         MAX_WEIGHT);
    if (!(options->flags & COLL_ON_DEVICE) && !options->device) {
        const struct gpu_driver *driver = gpu_driver_in_use();
        options->device = driver ? driver->device_current() : COLL_HOST;
    }
    options->flags |= COLL_ON_DEVICE | (any_order ? COLL_ORDER_ANY : 0);
    if (options->tuning && tuning_parse(&params->tuning, options->tuning, err))
        return err->status;
    options->tuning = NULL;
    const char *token = options->token && *options->token ? options->token : getenv("COLL_TOKEN");
    options->token = NULL;
    params->token_is_given = token && *token;
    if (params->token_is_given)
        return join_params_copy(params->token, token, strlen(token), "token", err);
    launcher_token(params->token, sizeof params->token);
    return COLL_OK;
}

coll_status join_params_address(struct join_params *params, const char *name, struct error *err)
{
    if (!name)
        return error_set(err, COLL_ERR_INVALID, "name is NULL");
    const char *at = strrchr(name, '@'), *host = getenv("COLL_COORDINATOR");
    size_t length = at ? (size_t)(at - name) : strlen(name);
    if (join_params_copy(params->name, name, length, "name", err) || !at)
        return length > MAX_NAME_BYTES ? err->status : COLL_OK;
    host = host && *host ? host : at + 1;
    if (!*host)
        return error_set(err, COLL_ERR_INVALID, "name has no host after its '@'");
    return join_params_copy(params->coordinator, host, strlen(host), "the coordinator", err);
}
