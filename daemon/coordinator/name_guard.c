#include "daemon/coordinator/name_guard.h"

#include "daemon/coordinator/roster.h"

#define NAME_GUARD_MS 5000

struct name_guard {
    struct list node;
    uint64_t communicator, expires;
    struct rendezvous_key key;
    struct roster *roster;
};

static struct list guarded = {&guarded, &guarded}; /* the recent ones */

struct name_guard *name_guard_new(uint64_t communicator, const struct rendezvous_key *key,
                                  const struct joiner *joiners, uint32_t size)
{
    struct name_guard *guard = malloc(sizeof *guard);
    if (!guard || !(guard->roster = roster_new(joiners, size))) {
        free(guard);
        return NULL;
    }
    guard->communicator = communicator;
    guard->expires = uv_now(&service.loop) + NAME_GUARD_MS;
    guard->key = *key;
    list_append(&guarded, &guard->node);
    return guard;
}

void name_guard_free(struct name_guard *guard)
{
    if (!guard)
        return;
    list_remove(&guard->node);
    free(guard->roster);
    free(guard);
}

bool name_is_guarded(const struct rendezvous_key *key)
{
    list_for_each(struct name_guard, guard, &guarded, node)
        if (uv_now(&service.loop) < guard->expires && rendezvous_key_equal(&guard->key, key))
            return true;
    return false;
}

/* A job's own processes may use a name again at any time, in any order. */
uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *request)
{
    struct holder process = {node_conn->conn.daemon, request->pid};
    list_for_each(struct name_guard, guard, &guarded, node) {
        if (uv_now(&service.loop) >= guard->expires) {
            list_remove(&guard->node);
        } else if (guard->roster->size == request->size && rendezvous_key_equal(&guard->key, key) &&
                   !roster_includes(guard->roster, process, request->rank)) {
            list_remove(&guard->node);
            return guard->communicator;
        }
    }
    return 0;
}
