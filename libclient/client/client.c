#include "libclient/client/client.h"

#include <sys/auxv.h>
#include <sys/eventfd.h>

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

coll_status client_call(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        uint64_t timeout, Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                        struct error *err)
{
    Colld__Rpc message = rpc_with(body_case, body);
    return rpc_call(&client->rpc, &message, timeout, expected, reply, err);
}

void client_wake_progress_thread(struct coll_client *client)
{
    if (atomic_exchange(&client->progress_thread.asleep, false))
        eventfd_write(client->progress_thread.wakeup, 1);
}
