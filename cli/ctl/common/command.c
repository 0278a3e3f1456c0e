#include "cli/ctl/common/command.h"

#include "base/quantity.h"
#include "cli/ctl/common/merge.h"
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

/* A query to one process of the daemon. */
struct inquiry {
    const char *socket, *topic;
    uint64_t daemon, timeout; /* the first is 0 for the current process */
    pthread_t thread;
    struct rpc_client rpc;
    struct rpc_reply hello;
    struct error err;
    json_t *answer;
};

/* Prefers the administration socket, if this user may connect to it. */
static coll_status inquiry_connect(struct inquiry *inquiry)
{
    struct rpc_client *rpc = &inquiry->rpc;
    const char *socket = inquiry->socket;
    inquiry->hello = (struct rpc_reply)RPC_REPLY_INIT;
    if (!socket) {
        socket = getenv("COLLD_SOCKET");
        socket = socket && *socket ? socket : DEFAULT_SOCKET;
    }
    char admin_socket[SOCKET_PATH_SIZE];
    admin_socket_for(admin_socket, socket);
    if (has_same_owner(admin_socket, socket)) {
        coll_status status = rpc_open_for_queries(rpc, admin_socket, inquiry->daemon,
                                                  &inquiry->hello, &inquiry->err);
        struct sockaddr_un peer;
        if (!getpeername(rpc->socket, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}))
            return status;
        rpc_close(rpc);
    }
    return rpc_open_for_queries(rpc, socket, inquiry->daemon, &inquiry->hello, &inquiry->err);
}

static void inquiry_ask(struct inquiry *inquiry)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = (char *)inquiry->topic;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = COLLD__RPC__BODY_QUERY;
    message.query = &query;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    json_error_t error;
    if (!rpc_call(&inquiry->rpc, &message, inquiry->timeout, COLLD__REPLY__BODY_JSON, &reply,
                  &inquiry->err) &&
        !(inquiry->answer = json_loads(reply.reply->json, 0, &error)))
        error_format(&inquiry->err, COLL_ERR_INVALID, "cannot read the answer of colld at %s: %s",
                     inquiry->rpc.path, error.text);
}

static void inquiry_close(struct inquiry *inquiry)
{
    rpc_close(&inquiry->rpc);
    rpc_reply_clear(&inquiry->hello);
}

/* If that process has ended meanwhile, the current one answers the Hello. */
static void *inquiry_run(void *context)
{
    struct inquiry *inquiry = context;
    if (!inquiry_connect(inquiry) && inquiry->hello.reply->hello->daemon == inquiry->daemon)
        inquiry_ask(inquiry);
    inquiry_close(inquiry);
    return NULL;
}

static bool some_process_is_silent;

static void inquiry_merge(struct inquiry *current, struct inquiry *retired, answer_merger *merge)
{
    pthread_join(retired->thread, NULL);
    if (retired->answer)
        merge(&current->answer, retired->answer);
    json_decref(retired->answer);
    some_process_is_silent |= retired->rpc.silent;
    if (retired->rpc.silent)
        program_complain("a process of colld from before an upgrade does not answer, so its jobs "
                         "are left out");
    else if (!retired->answer && retired->err.status == COLL_ERR_LIMIT)
        program_complain("jobs from before an upgrade are left out: %s", retired->err.text);
}

/* All at once, since a trace must cover the same time in each. */
static void inquiry_ask_all(struct inquiry *current, answer_merger *merge)
{
    const Colld__Hello *hello = current->hello.reply->hello;
    size_t count = merge ? hello->n_siblings : 0;
    CLEANUP(free_pointer) struct inquiry *retired = calloc_or_exit(count + 1, sizeof *retired);
    json_object_seed(0);
    for (size_t i = 0; i < count; i++) {
        retired[i] = (struct inquiry){.socket = current->socket,
                                      .topic = current->topic,
                                      .daemon = hello->siblings[i],
                                      .timeout = current->timeout};
        if (pthread_create(&retired[i].thread, NULL, inquiry_run, &retired[i])) {
            program_complain("cannot start a thread");
            exit(EXIT_FAILURE);
        }
    }
    inquiry_ask(current);
    for (size_t i = 0; i < count; i++)
        inquiry_merge(current, &retired[i], merge);
}

int command_query(const struct invocation *invocation, const char *topic, uint64_t timeout,
                  json_t **document)
{
    CLEANUP(inquiry_close)
    struct inquiry current = {.socket = invocation->socket, .topic = topic, .timeout = timeout};
    if (!inquiry_connect(&current))
        inquiry_ask_all(&current, merger_for(topic));
    if ((*document = current.answer))
        return EXIT_SUCCESS;
    program_complain("%s", current.err.text);
    return current.err.status == COLL_ERR_DAEMON ? EXIT_NO_DAEMON : EXIT_FAILURE;
}

bool command_missed_a_process(void)
{
    return some_process_is_silent;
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
