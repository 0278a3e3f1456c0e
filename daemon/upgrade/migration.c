#include "daemon/upgrade/migration.h"

#include "base/text.h"
#include "daemon/comm/join.h"
#include "daemon/core/log.h"
#include "daemon/device/host.h"
#include "daemon/ras/stack.h"
#include "daemon/session/memory.h"

/* A sibling that has not answered for this long is not waited for. */
#define LONGEST_HOLD (100 * MILLISECOND)

/* --- Leaving --- */

static void regions_send(const struct session *session, struct sibling *to)
{
    list_for_each(struct region, region, &session->regions, of_owner) {
        Colld__Sibling__Region body = COLLD__SIBLING__REGION__INIT;
        body.id = region->id;
        body.bytes = region->bytes;
        Colld__Sibling__Message message = COLLD__SIBLING__MESSAGE__INIT;
        message.body_case = SIBLING_BODY(REGION);
        message.region = &body;
        sibling_send(to, &message, &region->fd, 1);
    }
}

static void session_send(struct session *session, struct sibling *to)
{
    static Colld__Sibling__Join joins[MAX_COMMUNICATORS], *pointers[MAX_COMMUNICATORS];
    Colld__Sibling__Session body = COLLD__SIBLING__SESSION__INIT;
    body.regions = session->region_count;
    body.joins = pointers;
    uint64_t now = uv_now(&service.loop);
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        Colld__Sibling__Join *join = pointers[body.n_joins] = &joins[body.n_joins];
        colld__sibling__join__init(join);
        join->rpc_id = membership->join.rpc_id;
        join->request = membership->join.request;
        join->left_ms = max_u64(membership->join.deadline, now + 1) - now;
        body.n_joins++;
    }
    Colld__Sibling__Message message = COLLD__SIBLING__MESSAGE__INIT;
    message.body_case = SIBLING_BODY(SESSION);
    message.session = &body;
    int fds[] = {framed_socket_fd(session->connection), stack_socket_fd(session)};
    regions_send(session, to);
    sibling_send(to, &message, fds, fds[1] < 0 ? 1 : 2);
    log_for(session->user, LOG_INFO,
            "passed the client with pid %d to process %d, which has its job", session->pid,
            to->pid);
    session_end(session);
}

static void session_move(struct session *session, struct sibling *to)
{
    bool ready = !session->pending_count && framed_socket_is_idle(session->connection);
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        ready &= !membership->join.sent;
        membership_recall(membership);
    }
    if (ready)
        session_send(session, to);
}

static struct sibling *session_destination(const struct session *session, const struct claims *own)
{
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        struct sibling *better =
            membership_seeks_ranks(membership) ? claims_find_better(own, membership) : NULL;
        if (better)
            return session_is_pinned(session) ? NULL : better;
    }
    return NULL;
}

/* --- Staying --- */

static bool siblings_have_seen(uint64_t serial)
{
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (sibling_serves(sibling) && sibling->seen < serial)
            return false;
    return true;
}

static void membership_refuse_divided(struct membership *membership, const struct sibling *rival)
{
    char name[SHOWN_NAME_SIZE];
    struct error err;
    error_format(&err, COLL_ERR_DAEMON,
                 "join \"%s\": colld was upgraded, and its processes %d and %d each serve other "
                 "communicators of these ranks; restart the older job, or name a coordinator",
                 text_escape(name, sizeof name, membership_title(membership)), getpid(),
                 rival->pid);
    membership_cancel(membership, &err);
}

static void membership_review(struct membership *membership, const struct claims *own,
                              uint64_t serial)
{
    const struct sibling *rival =
        *membership->join.coord_conn->coordinator ? NULL : claims_find_rival(own, membership);
    struct join_hold *hold = &membership->join.hold;
    if (rival) {
        membership_refuse_divided(membership, rival);
        return;
    }
    if (!hold->is_on || membership->join.sent)
        return;
    if (!hold->since)
        *hold = (struct join_hold){true, clock_now(), serial};
    if (!siblings_have_seen(hold->serial) && clock_now() - hold->since < LONGEST_HOLD)
        return;
    *hold = (struct join_hold){0};
    coord_conn_send_joins(membership->join.coord_conn);
}

void migration_review(const struct claims *own, uint64_t serial)
{
    list_for_each(struct session, session, sessions_all(), node) {
        struct sibling *to = session_destination(session, own);
        if (to) {
            session_move(session, to);
            continue;
        }
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (membership_seeks_ranks(membership))
                membership_review(membership, own, serial);
    }
}

/* --- Arriving --- */

void migration_take_region(struct sibling *from, const Colld__Sibling__Region *message)
{
    struct region *region = region_new(0);
    if (!region)
        return;
    region->fd = framed_socket_take_fd(from->connection);
    region->id = message->id;
    if (host_map(region, message->bytes, &(struct error){0}))
        region_drop(region);
    else
        list_append(&from->regions, &region->of_owner);
}

void migration_clear(struct sibling *from)
{
    list_for_each(struct region, region, &from->regions, of_owner) {
        list_remove(&region->of_owner);
        region_drop(region);
    }
}

static void join_resume(struct session *session, const Colld__Sibling__Join *moved)
{
    Colld__Join *join = colld__join__unpack(NULL, moved->request.len, moved->request.data);
    if (join)
        join_start_within(session, moved->rpc_id, join, moved->left_ms);
    else
        session_refuse(session, moved->rpc_id, &out_of_memory);
    colld__join__free_unpacked(join, NULL);
}

void migration_take_session(struct sibling *from, const Colld__Sibling__Session *message)
{
    int socket = framed_socket_take_fd(from->connection);
    struct session *session = socket < 0 ? NULL : session_adopt(socket);
    if (session)
        list_for_each(struct region, region, &from->regions, of_owner)
            memory_adopt(session, region);
    migration_clear(from);
    if (!session)
        return;
    if (session->region_count != message->regions) {
        session_expel(session, COLL_ERR_NO_MEMORY, "its memory could not follow it in an upgrade");
        return;
    }
    stack_socket_adopt(session, framed_socket_take_fd(from->connection));
    for (size_t i = 0; i < message->n_joins; i++)
        join_resume(session, message->joins[i]);
}
