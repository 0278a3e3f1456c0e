/*
 * Joining by an id, as with ncclUniqueId. An id is a communicator's name: a prefix, a random job
 * name, and the address of the creator's daemon. If that daemon does not listen, the name has no
 * address, and is followed by a zero and the daemon's origin. Ranks of any other daemon would each
 * wait alone, so they are refused.
 */
#include "libclient/join/join.h"
#include "libclient/join/params.h"

#include <collclient_private.h>
#include <stdio.h>
#include <sys/random.h>

static coll_status daemon_ask(coll_client *client, char *topic, char answer[COLL_ID_BYTES],
                              struct error *err)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = topic;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (client_call(client, RPC(QUERY), &query, RPC_TIMEOUT, REPLY(JSON), &reply, err))
        return err->status;
    snprintf(answer, COLL_ID_BYTES, "%s", reply.reply->json);
    return COLL_OK;
}

coll_status coll_id_create(coll_client *client, coll_id *id)
{
    if (!id)
        return last_error_null("coll_id_create", "id");
    if (client_check(client, "coll_id_create"))
        return COLL_ERR_INVALID;
    struct error err;
    char host[COLL_ID_BYTES], origin[COLL_ID_BYTES] = "";
    if (daemon_ask(client, "coordinator", host, &err) ||
        (!*host && daemon_ask(client, "origin", origin, &err)))
        return last_error_publish(&err);
    unsigned long long random;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return last_error_set(COLL_ERR_NO_MEMORY, "coll_id_create: there are no random numbers");
    *id = (coll_id){{0}};
    if (snprintf(id->opaque, sizeof id->opaque, ID_PREFIX "%016llx%c%s", random, *host ? '@' : '\0',
                 *host ? host : origin) >= (int)sizeof id->opaque)
        return last_error_set(COLL_ERR_LIMIT, "this node's address is too long for an id: %s",
                              host);
    return COLL_OK;
}

static coll_status id_check_origin(coll_client *client, const coll_id *id, struct error *err)
{
    const char *origin = id->opaque + min_u64(strlen(id->opaque) + 1, COLL_ID_BYTES - 1);
    char own[COLL_ID_BYTES], shown[SHOWN_NAME_BYTES];
    if (!*origin)
        return COLL_OK;
    if (daemon_ask(client, "origin", own, err))
        return err->status;
    if (!strcmp(own, origin))
        return COLL_OK;
    return error_set(err, COLL_ERR_NETWORK,
                     "the nodes do not form a cluster: the id is from the colld on node %s, which "
                     "does not listen for others, and this rank has the one on node %s; give all "
                     "nodes one key from `colld-ctl keygen`, and restart their daemons",
                     text_escape(shown, sizeof shown, origin), own);
}

coll_status coll_comm_join_id(coll_client *client, const coll_id *id, int rank, int size,
                              const coll_comm_options *options, coll_comm **comm)
{
    if (comm)
        *comm = NULL;
    if (!id || !comm)
        return last_error_null("coll_comm_join_id", id ? "comm" : "id");
    if (client_check(client, "coll_comm_join_id"))
        return COLL_ERR_INVALID;
    if (strncmp(id->opaque, ID_PREFIX, strlen(ID_PREFIX)) != 0 || id->opaque[COLL_ID_BYTES - 1])
        return last_error_set(COLL_ERR_INVALID, "id is not from coll_id_create()");
    struct error err;
    struct join_params params;
    if (join_params_init(&params, options, &err) ||
        join_params_address(&params, id->opaque + strlen(ID_PREFIX), &err) ||
        id_check_origin(client, id, &err))
        return last_error_publish(&err);
    params.rank = rank;
    params.size = size;
    /* The id is unique already, and its ranks may come from different launchers. */
    return comm_join(client, &params, (struct join_mode){.token = ""}, comm, &err)
               ? last_error_publish(&err)
               : COLL_OK;
}
