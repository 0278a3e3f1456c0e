#include "libclient/stack/reporter.h"

#include "base/mailbox.h"
#include "base/variable.h"
#include "libclient/stack/native.h"
#include "libclient/stack/python.h"
#include "proto/limits.h"

#include <errno.h>
#include <sys/socket.h>

static void stacks_describe(const struct coll_client *client, char *text, size_t size)
{
    if (python_stacks_describe(text, size))
        return;
    native_stack_describe(getpid(), "the main thread", text, size);
    if (client->stack_reporter.connecting_thread != getpid())
        native_stack_describe(client->stack_reporter.connecting_thread, "the thread that connected",
                              text, size);
}

static void *stack_reporter_run(void *argument)
{
    const struct coll_client *client = argument;
    int socket = client->stack_reporter.socket;
    char question;
    for (ssize_t got; (got = recv(socket, &question, 1, 0)) > 0 || (got && errno == EINTR);) {
        char text[MAX_STACK_BYTES] = "";
        if (got < 0)
            continue;
        stacks_describe(client, text, sizeof text);
        send(socket, text, strlen(text) + 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    return NULL;
}

coll_status stack_reporter_start(struct coll_client *client, struct error *err)
{
    if (variable_switch("COLL_STACKS", "on", "off", &client->stack_reporter.refused, err))
        return err->status;
    client->stack_reporter.connecting_thread = gettid();
    stack_reporter_restart(client);
    return COLL_OK;
}

void stack_reporter_restart(struct coll_client *client)
{
    stack_reporter_stop(client);
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = "stack-socket";
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    struct error ignored;
    if (client->stack_reporter.refused ||
        client_call_once(client, RPC(QUERY), &query, RPC_TIMEOUT, REPLY(JSON), &reply, &ignored))
        return;
    client->stack_reporter.socket = reply.fds[0];
    reply.fds[0] = -1;
    if (client->stack_reporter.socket >= 0 &&
        thread_start(&client->stack_reporter.thread, "collclient-ras", stack_reporter_run, client))
        close_fd(&client->stack_reporter.socket);
}

void stack_reporter_stop(struct coll_client *client)
{
    if (client->stack_reporter.socket < 0)
        return;
    shutdown(client->stack_reporter.socket, SHUT_RDWR);
    pthread_join(client->stack_reporter.thread, NULL);
    close_fd(&client->stack_reporter.socket);
}
