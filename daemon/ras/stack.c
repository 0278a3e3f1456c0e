#include "daemon/ras/stack.h"

#include "daemon/core/json.h"
#include "proto/limits.h"

#include <string.h>
#include <sys/socket.h>

struct stack_socket {
    struct list node;
    const struct session *session;
    int socket;
    uint64_t asked_at; /* 0 if it never was */
    json_t *lines;     /* the answer to that, or NULL */
};

static struct list stack_sockets = {&stack_sockets, &stack_sockets};

static struct stack_socket *stack_socket_find(uint64_t client)
{
    list_for_each(struct stack_socket, found, &stack_sockets, node)
        if (found->session->id == client)
            return found;
    return NULL;
}

int stack_socket_fd(const struct session *session)
{
    const struct stack_socket *own = stack_socket_find(session->id);
    return own ? own->socket : -1;
}

bool stack_socket_adopt(const struct session *session, int socket)
{
    struct stack_socket *own = socket < 0 ? NULL : malloc(sizeof *own);
    if (!own) {
        close_fd(&socket);
        return false;
    }
    *own = (struct stack_socket){.session = session, .socket = socket};
    list_append(&stack_sockets, &own->node);
    return true;
}

void stack_socket_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    static const struct error refusal = {COLL_ERR_LIMIT, "the client can have no stack socket"};
    int ends[2] = {-1, -1};
    if (stack_socket_find(session->id) ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ||
        !stack_socket_adopt(session, ends[0])) {
        close_fd(&ends[1]);
        session_refuse(session, rpc_id, &refusal);
        return;
    }
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = "";
    session_reply(session, rpc_id, &reply, &ends[1], 1);
    close(ends[1]);
}

void stack_socket_close(const struct session *session)
{
    struct stack_socket *own = stack_socket_find(session->id);
    if (!own)
        return;
    list_remove(&own->node);
    close(own->socket);
    json_decref(own->lines);
    free(own);
}

static void stack_socket_read(struct stack_socket *own)
{
    char text[MAX_STACK_BYTES], *rest;
    ssize_t length = recv(own->socket, text, sizeof text - 1, MSG_DONTWAIT);
    if (length <= 0)
        return;
    text[length] = '\0';
    own->lines = json_array();
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        json_array_append_new(own->lines, json_text(line));
}

json_t *stack_describe(uint64_t client, uid_t user, uint64_t age_ms)
{
    struct stack_socket *own = stack_socket_find(client);
    if (!own || own->session->user != user)
        return NULL;
    if (own->asked_at && !own->lines)
        stack_socket_read(own);
    uint64_t now = clock_now();
    if (!own->asked_at || (own->lines && (now - own->asked_at) / MILLISECOND > age_ms)) {
        json_decref(own->lines);
        own->lines = NULL;
        own->asked_at = now;
        send(own->socket, "?", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    return json_pack("{s:O?}", "lines", own->lines);
}
