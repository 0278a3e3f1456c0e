#include "cli/ctl/common/command.h"

#include "base/quantity.h"
#include "proto/admin/admin.h"
#include "proto/rpc.h"

#include <sys/socket.h>
#include <sys/stat.h>

/* In a shared folder, another user could have made a socket of that name. */
static bool has_same_owner(const char *admin_socket, const char *client_socket)
{
    struct stat admin, client;
    return !stat(admin_socket, &admin) && !stat(client_socket, &client) &&
           admin.st_uid == client.st_uid;
}

/* Prefers the administration socket, if this user may connect to it. */
static coll_status command_connect(struct rpc_client *rpc, const char *socket, struct error *err)
{
    if (!socket) {
        socket = getenv("COLLD_SOCKET");
        socket = socket && *socket ? socket : DEFAULT_SOCKET;
    }
    char admin_socket[SOCKET_PATH_SIZE];
    admin_socket_for(admin_socket, socket);
    if (has_same_owner(admin_socket, socket)) {
        coll_status status = rpc_open(rpc, admin_socket, err);
        struct sockaddr_un peer;
        if (!getpeername(rpc->socket, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}))
            return status;
        rpc_close(rpc);
    }
    return rpc_open(rpc, socket, err);
}

int command_query(const struct invocation *invocation, const char *topic, uint64_t timeout,
                  json_t **document)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = (char *)topic;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = COLLD__RPC__BODY_QUERY;
    message.query = &query;

    struct error err;
    CLEANUP(rpc_close) struct rpc_client rpc;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (command_connect(&rpc, invocation->socket, &err) ||
        rpc_call(&rpc, &message, timeout, COLLD__REPLY__BODY_JSON, &reply, &err)) {
        program_complain("%s", err.text);
        return err.status == COLL_ERR_DAEMON ? EXIT_NO_DAEMON : EXIT_FAILURE;
    }
    json_error_t error;
    *document = json_loads(reply.reply->json, 0, &error);
    if (*document)
        return EXIT_SUCCESS;
    program_complain("cannot read the answer of colld at %s: %s", rpc.path, error.text);
    return EXIT_FAILURE;
}

int command_show(const struct invocation *invocation, const char *topic,
                 void (*show)(const json_t *document))
{
    json_auto_t *document = NULL;
    int status = command_query(invocation, topic, RPC_TIMEOUT, &document);
    if (!status)
        (invocation->json ? output_json : show)(document);
    return status;
}

bool command_time(const char *option, const char *text, uint64_t least_ms, uint64_t *milliseconds)
{
    if (!text || (quantity_parse(units_of_milliseconds, text, milliseconds) &&
                  *milliseconds >= least_ms && *milliseconds <= MAX_TIMEOUT_MS))
        return true;
    return program_fail("%s takes a time of at least %llu ms with its unit, such as 2s, not \"%s\"",
                        option, (unsigned long long)least_ms, text);
}

int command_query_selected(const struct invocation *invocation, const char *topic, uint64_t number,
                           json_t **document)
{
    char text[2 * MAX_NAME_BYTES];
    const char *selector = invocation->arguments[0];
    snprintf(text, sizeof text, "%s %llu %s", topic, (unsigned long long)number,
             selector ? selector : "");
    return command_query(invocation, text, RPC_TIMEOUT, document);
}

bool answer_is_empty(const json_t *answer)
{
    return !json_array_size(json_object_get(answer, "charts")) &&
           !json_array_size(json_object_get(answer, "joins"));
}

int command_check_selector(const struct invocation *invocation, const json_t *answer)
{
    const char *selector = invocation->arguments[0];
    if (!selector || !*selector || !answer_is_empty(answer))
        return EXIT_SUCCESS;
    program_complain("this node has no communicator or job \"%s\": see `colld-ctl status`, or "
                     "`colld-ctl history` if it has ended",
                     selector);
    return EXIT_FAILURE;
}
