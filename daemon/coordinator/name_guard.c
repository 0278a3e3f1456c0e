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
    struct name_guard *name_guard = malloc(sizeof *name_guard + size * sizeof *name_guard->holders);
    if (!name_guard)
        return NULL;
    *name_guard = (struct name_guard){.communicator = communicator,
                                      .expires = uv_now(&service.loop) + NAME_GUARD_MS,
                                      .key = *key,
                                      .size = size};
    for (uint32_t rank = 0; rank < size; rank++)
        name_guard->holders[rank] =
            (struct holder){joiners[rank].node_conn->conn.daemon, joiners[rank].pid};
    list_append(&guarded, &name_guard->node);
    return name_guard;
}

void name_guard_free(struct name_guard *name_guard)
{
    if (name_guard)
        list_remove(&name_guard->node);
    free(name_guard);
}

/* A job's own processes may use a name again at any time, in any order. */
static bool name_guard_includes(const struct name_guard *name_guard, struct holder process,
                                uint32_t likely_rank)
{
    for (uint32_t i = 0; i < name_guard->size; i++) {
        const struct holder *holder = &name_guard->holders[(likely_rank + i) % name_guard->size];
        if (holder->daemon == process.daemon && holder->pid == process.pid)
            return true;
    }
    return false;
}

uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *join_request)
{
    struct holder process = {node_conn->conn.daemon, join_request->pid};
    list_for_each(struct name_guard, name_guard, &guarded, node) {
        if (uv_now(&service.loop) >= name_guard->expires) {
            list_remove(&name_guard->node);
        } else if (name_guard->size == join_request->size &&
                   rendezvous_key_equal(&name_guard->key, key) &&
                   !name_guard_includes(name_guard, process, join_request->rank)) {
            list_remove(&name_guard->node);
            return name_guard->communicator;
        }
    }
    return 0;
}
