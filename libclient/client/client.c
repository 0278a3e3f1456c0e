#include "libclient/client/client.h"

#include "base/text.h"

#include <sys/auxv.h>
#include <sys/eventfd.h>

#define AWAIT_POLL_US 500

pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
struct list clients = {&clients, &clients};
_Atomic bool process_has_captured;

uint64_t process_identity(void)
{
    /* The kernel's random bytes seed the stack guard, so they are folded until they tell little. */
    uint64_t random[2];
    memcpy(random, (const void *)getauxval(AT_RANDOM), sizeof random);
    return hash_mix(hash_mix(0, random[0]) ^ random[1], (uint64_t)getpid());
}

coll_status client_check(const struct coll_client *client, const char *function)
{
    if (!client)
        return last_error_null(function, "client");
    if (client->inherited)
        return last_error_set(COLL_ERR_INVALID, "%s: handles are void after fork(): connect again",
                              function);
    return COLL_OK;
}

static Colld__Rpc rpc_with(Colld__Rpc__BodyCase body_case, void *body)
{
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = body_case;
    message.hello = body; /* All bodies are pointers in one union. */
    return message;
}

coll_status client_send(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        struct error *err)
{
    struct error ignored;
    Colld__Rpc message = rpc_with(body_case, body);
    return rpc_send(&client->rpc, &message, err ? err : &ignored);
}

coll_status client_call_once(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                             uint64_t timeout, Colld__Reply__BodyCase expected,
                             struct rpc_reply *reply, struct error *err)
{
    Colld__Rpc message = rpc_with(body_case, body);
    return rpc_call(&client->rpc, &message, timeout, expected, reply, err);
}

/* By the watcher's attempts, so that a process that was itself stopped blames nobody. */
bool client_is_overdue(const struct coll_client *client, uint64_t since)
{
    return client->lost && client->reattach.tried_at > max_u64(since, client->reattach.lost_at) +
                                                           rpc_patience(&client->rpc);
}

coll_status client_lost(struct coll_client *client, struct error *err)
{
    coll_status status = rpc_lost(&client->rpc, err);
    pthread_mutex_lock(&client->reattach.lock);
    if (client->reattach.obstacle.status)
        text_append(err->text, sizeof err->text, "; %s", client->reattach.obstacle.text);
    pthread_mutex_unlock(&client->reattach.lock);
    return status;
}

/* A silent daemon has had its time already. */
coll_status client_await_daemon(struct coll_client *client, struct error *err)
{
    uint64_t since = clock_now();
    while (rpc_is_broken(&client->rpc) || client->lost) {
        if (!client->reattach.comms || client->rpc.silent || client_is_overdue(client, since))
            return client_lost(client, err);
        usleep(AWAIT_POLL_US);
    }
    return COLL_OK;
}

coll_status client_call_with_fd(struct coll_client *client, Colld__Rpc__BodyCase body_case,
                                void *body, int fd, uint64_t timeout,
                                Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                                struct error *err)
{
    for (;;) {
        uint32_t generation = client->rpc.generation;
        Colld__Rpc message = rpc_with(body_case, body);
        coll_status status =
            rpc_call_with_fd(&client->rpc, &message, fd, timeout, expected, reply, err);
        if (status != COLL_ERR_DAEMON || !client->reattach.comms ||
            (!rpc_is_broken(&client->rpc) && generation == client->rpc.generation))
            return status;
        if ((status = client_await_daemon(client, err)))
            return status;
    }
}

coll_status client_call(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        uint64_t timeout, Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                        struct error *err)
{
    return client_call_with_fd(client, body_case, body, -1, timeout, expected, reply, err);
}

void client_wake_progress_thread(struct coll_client *client)
{
    if (atomic_exchange(&client->progress_thread.asleep, false))
        eventfd_write(client->progress_thread.wakeup, 1);
}
