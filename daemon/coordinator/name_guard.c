#include "daemon/coordinator/name_guard.h"

#include "daemon/coordinator/roster.h"

/* Jobs that start within this time are not told apart by their parents, or by a short time-out. */
#define SAME_START_MS 5000

struct name_guard {
    struct list node;
    uint64_t communicator, formed, expires;
    struct holder parent; /* of all its processes, or with no pid */
    struct rendezvous_key key;
    struct roster *roster;
};

static struct list guarded = {&guarded, &guarded}; /* the recent ones */

static bool guard_has_parent(const struct name_guard *guard, const struct node_conn *node_conn,
                             uint32_t pid)
{
    return guard->parent.daemon == node_conn->conn.daemon && guard->parent.pid == pid;
}

/* A process that has started all ranks of a communicator has started one whole job. */
static bool guard_concerns(const struct name_guard *guard, const struct node_conn *node_conn,
                           const Colld__Peer__JoinRequest *request)
{
    return !guard->parent.pid || guard_has_parent(guard, node_conn, request->parent_pid) ||
           uv_now(&service.loop) < guard->formed + SAME_START_MS;
}

/* Whether that process holds a rank, and has started the others that do. */
static bool ranks_are_family_of(const struct joiner *joiners, uint32_t size, uint32_t pid)
{
    bool holds_one = false;
    for (const struct joiner *joiner = joiners; joiner < joiners + size; joiner++) {
        if (joiner->node_conn->conn.daemon != joiners->node_conn->conn.daemon ||
            (joiner->pid != pid && joiner->parent_pid != pid))
            return false;
        holds_one |= joiner->pid == pid;
    }
    return pid && holds_one;
}

bool name_guard_is_needless(const struct joiner *joiners, uint32_t size)
{
    return ranks_are_family_of(joiners, size, joiners->pid) ||
           ranks_are_family_of(joiners, size, joiners->parent_pid);
}

struct name_guard *name_guard_new(uint64_t communicator, const struct rendezvous_key *key,
                                  const struct joiner *joiners, uint32_t size)
{
    struct name_guard *guard = malloc(sizeof *guard);
    if (!guard || !(guard->roster = roster_new(joiners, size))) {
        free(guard);
        return NULL;
    }
    guard->communicator = communicator;
    guard->formed = uv_now(&service.loop);
    guard->expires = guard->formed + SAME_START_MS;
    guard->parent = (struct holder){joiners->node_conn->conn.daemon, joiners->parent_pid};
    for (const struct joiner *joiner = joiners; joiner < joiners + size; joiner++) {
        guard->expires = max_u64(guard->expires, guard->formed + joiner->timeout_ms);
        if (!guard_has_parent(guard, joiner->node_conn, joiner->parent_pid))
            guard->parent.pid = 0;
    }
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
                   guard_concerns(guard, node_conn, request) &&
                   !roster_includes(guard->roster, process, request->rank)) {
            list_remove(&guard->node);
            return guard->communicator;
        }
    }
    return 0;
}
