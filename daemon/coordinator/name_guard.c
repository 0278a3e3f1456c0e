#include "daemon/coordinator/name_guard.h"

#define NAME_GUARD_MS 5000

struct holder {
    uint64_t daemon;
    uint32_t pid;
};

struct name_guard {
    struct list node;
    uint64_t communicator, expires;
    struct rendezvous_key key;
    uint32_t size;
    struct holder holders[]; /* [rank] */
};

static struct list guarded = {&guarded, &guarded}; /* the recent ones */

struct name_guard *name_guard_new(uint64_t communicator, const struct rendezvous_key *key,
                                  const struct joiner *joiners, uint32_t size)
{
    struct name_guard *guard = malloc(sizeof *guard + size * sizeof *guard->holders);
    if (!guard)
        return NULL;
    *guard = (struct name_guard){.communicator = communicator,
                                 .expires = uv_now(&service.loop) + NAME_GUARD_MS,
                                 .key = *key,
                                 .size = size};
    for (uint32_t rank = 0; rank < size; rank++)
        guard->holders[rank] =
            (struct holder){joiners[rank].node_conn->conn.daemon, joiners[rank].pid};
    list_append(&guarded, &guard->node);
    return guard;
}

void name_guard_free(struct name_guard *guard)
{
    if (guard)
        list_remove(&guard->node);
    free(guard);
}

/* A job's own processes may use a name again at any time, in any order. */
static bool name_guard_includes(const struct name_guard *guard, struct holder process,
                                uint32_t likely_rank)
{
    for (uint32_t i = 0; i < guard->size; i++) {
        const struct holder *holder = &guard->holders[(likely_rank + i) % guard->size];
        if (holder->daemon == process.daemon && holder->pid == process.pid)
            return true;
    }
    return false;
}

uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *request)
{
    struct holder process = {node_conn->conn.daemon, request->pid};
    list_for_each(struct name_guard, guard, &guarded, node) {
        if (uv_now(&service.loop) >= guard->expires) {
            list_remove(&guard->node);
        } else if (guard->size == request->size && rendezvous_key_equal(&guard->key, key) &&
                   !name_guard_includes(guard, process, request->rank)) {
            list_remove(&guard->node);
            return guard->communicator;
        }
    }
    return 0;
}
