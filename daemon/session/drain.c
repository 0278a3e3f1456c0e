#include "daemon/session/drain.h"

#include "daemon/cluster/conn/control_conn.h"
#include "daemon/core/json.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"

#define NOT_DRAINING UINT64_MAX

static uint64_t last_admitted = NOT_DRAINING; /* a session's id */

bool drain_is_on(void)
{
    return last_admitted != NOT_DRAINING;
}

coll_status drain_admit(const struct session *session, struct error *err)
{
    if (session->id <= last_admitted || session->membership_count || session->is_adopted)
        return COLL_OK;
    list_for_each(struct session, other, sessions_all(), node)
        if (other->id <= last_admitted && session->pid && other->pid == session->pid)
            return COLL_OK;
    return error_set(err, COLL_ERR_DAEMON,
                     "colld on node %s is being drained and takes no new jobs: use another node, "
                     "or ask its administrator",
                     service.node);
}

/* A client between two communicators counts too, since a restart would break it. */
size_t drain_clients_left(void)
{
    size_t count = 0;
    list_for_each(struct session, session, sessions_all(), node)
        count += session->membership_count || session->is_adopted ||
                 (!session->admin && session->id <= last_admitted);
    return count;
}

/* A daemon may coordinate a job that has no rank on its node. */
size_t drain_peers_left(void)
{
    size_t count = 0;
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        count += conn->remote && conn->authenticated && !conn->handler->calls &&
                 conn->handler->in_use(conn);
    return count;
}

struct users {
    uint64_t clients, peers;
};

static struct users users_left(void)
{
    struct users users = {drain_clients_left(), drain_peers_left()};
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        users.clients += sibling->report->clients;
        users.peers += sibling->report->peers;
    }
    return users;
}

void drain_set(bool on)
{
    if (on != drain_is_on())
        last_admitted = on ? sessions_last_id() : NOT_DRAINING;
    siblings_touch();
}

static void drain_start(const struct session *asker)
{
    if (!drain_is_on())
        log_line(LOG_NOTICE, "draining, as user %u asked: new jobs are refused", asker->user);
    drain_set(true);
}

static void drain_cancel(const struct session *asker)
{
    if (drain_is_on())
        log_line(LOG_NOTICE, "taking jobs again, as user %u asked", asker->user);
    drain_set(false);
}

static coll_status drain_apply(const struct session *asker, const char *action, struct error *err)
{
    if (!asker->admin)
        return error_set(err, COLL_ERR_INVALID, ONLY_ADMINISTRATORS("drain"));
    if (service.retired && *action)
        return error_set(err, COLL_ERR_INVALID, "colld was upgraded just now: try again");
    if (!strcmp(action, "cancel")) {
        drain_cancel(asker);
    } else if (!strcmp(action, "if-idle")) {
        if (!users_left().clients && !users_left().peers)
            drain_start(asker);
    } else if (!strcmp(action, "start")) {
        drain_start(asker);
    } else if (*action) {
        return error_set(err, COLL_ERR_UNSUPPORTED, "colld does not know this way to drain");
    }
    return COLL_OK;
}

void drain_query(struct session *session, uint64_t rpc_id, const char *argument)
{
    struct error err;
    if (drain_apply(session, argument, &err)) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    session_reply_json(session, rpc_id,
                       json_pack("{s:i, s:b, s:I, s:I}", "format", JSON_FORMAT, "draining",
                                 drain_is_on(), "clients", json_count(users_left().clients),
                                 "peers", json_count(users_left().peers)));
}
