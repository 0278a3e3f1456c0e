#include "daemon/dispatch.h"

#include "daemon/cluster/advertise.h"
#include "daemon/comm/join.h"
#include "daemon/comm/pools.h"
#include "daemon/comm/rank_rpc.h"
#include "daemon/comm/stall.h"
#include "daemon/core/sibling.h"
#include "daemon/ping/ping.h"
#include "daemon/ras/abort.h"
#include "daemon/ras/query.h"
#include "daemon/ras/stack.h"
#include "daemon/session/drain.h"
#include "daemon/session/memory.h"
#include "daemon/session/pending_rpc.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/status.h"
#include "daemon/telemetry/topology.h"
#include "daemon/telemetry/trace.h"
#include "daemon/upgrade/upgrade.h"
#include "proto/release.h"

#include <string.h>

/* Plain text, so that the library needs no JSON parser. */
static void coordinator_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    char address[HOST_PORT_TEXT_SIZE];
    session_reply_text(session, rpc_id, advertised_address(address));
}

/* What tells this daemon from others, even of one host name, and stays the same after a restart. */
static void origin_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    uint64_t hash = 0;
    for (const char *at = service.config.socket; *at; at++)
        hash = hash_mix(hash, (uint8_t)*at);
    char origin[96];
    snprintf(origin, sizeof origin, "%.64s (%08x)", service.node, (unsigned)hash);
    session_reply_text(session, rpc_id, origin);
}

static void on_ping_done(void *context, json_t *report)
{
    struct pending_rpc *pending = context;
    session_reply_json(pending->session, pending->rpc_id, report);
    pending_rpc_free(pending);
}

static void ping_query(struct session *session, uint64_t rpc_id, const char *address)
{
    struct error err;
    struct pending_rpc *pending = pending_rpc_new(session, rpc_id, sizeof *pending);
    if (pending &&
        ping_start(address, session_is_restricted(session), on_ping_done, pending, &err)) {
        session_refuse(session, rpc_id, &err);
        pending_rpc_free(pending);
    }
}

/* A query holds the name of a topic, and for some topics a space and an argument. */
static const struct {
    const char *name;
    void (*answer)(struct session *session, uint64_t rpc_id, const char *argument);
} topics[] = {
    {"status", status_query},
    {"topology", topology_query},
    {"coordinator", coordinator_query},
    {"origin", origin_query},
    {"ping", ping_query},
    {"drain", drain_query},
    {"upgrade", upgrade_query},
    {"metrics", metrics_query},
    {"trace", trace_query},
    {"heartbeat", stall_heartbeat},
    {"inspect", ras_query_inspect},
    {"history", ras_query_history},
    {"activity", ras_query_activity},
    {"stack", ras_query_stack},
    {"stack-socket", stack_socket_query},
    {"abort", abort_query},
};

static void dispatch_topic(struct session *session, uint64_t rpc_id, const Colld__Query *query)
{
    size_t length = strcspn(query->topic, " ");
    for (size_t i = 0; i < ARRAY_SIZE(topics); i++) {
        if (strlen(topics[i].name) == length && !strncmp(query->topic, topics[i].name, length)) {
            topics[i].answer(session, rpc_id, query->topic + length + (query->topic[length] != 0));
            return;
        }
    }
    session_refuse(session, rpc_id,
                   &(struct error){COLL_ERR_UNSUPPORTED, "colld does not know this topic"});
}

static void refuse_protocol(struct session *session, uint64_t rpc_id, struct release release)
{
    struct error err;
    error_format(&err, COLL_ERR_UNSUPPORTED,
                 "libcollclient speaks protocol %u, and the running colld %s protocol %u: %s",
                 session->protocol, release.version, release.client_protocol,
                 session->protocol < release.client_protocol
                     ? "upgrade the program's libcollclient to the daemon's release"
                     : "upgrade colld to the library's release");
    session_refuse(session, rpc_id, &err);
}

static bool ranks_wait_for(uid_t user, const char *name)
{
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (session->user == user && !membership->communicator &&
                !strcmp(membership->name, name))
                return true;
    return false;
}

/* A process with the old library may complete a job of a retired process, but start none. */
static void dispatch_join(struct session *session, uint64_t rpc_id, const Colld__Join *join)
{
    const struct sibling *current = session->is_outdated ? sibling_newer(0) : NULL;
    if (current && !join->spare && !join->repair && !join->reattach &&
        !ranks_wait_for(session->user, join->name)) {
        refuse_protocol(
            session, rpc_id,
            (struct release){current->report->version, current->report->client_protocol, 0});
        return;
    }
    session->is_outdated = false;
    join_start(session, rpc_id, join);
}

void dispatch_rpc(struct session *session, const Colld__Rpc *rpc)
{
    if (session->protocol != this_release.client_protocol &&
        rpc->body_case != COLLD__RPC__BODY_QUERY) {
        refuse_protocol(session, rpc->id, this_release);
        return;
    }
    if (session->only_queries && rpc->body_case != COLLD__RPC__BODY_QUERY) {
        session_expel(session, COLL_ERR_INVALID, "it said that it would send only queries");
        return;
    }
    if (rpc->body_case != COLLD__RPC__BODY_SUBMIT)
        siblings_touch();
    switch (rpc->body_case) {
    case COLLD__RPC__BODY_JOIN:
        dispatch_join(session, rpc->id, rpc->join);
        break;
    case COLLD__RPC__BODY_CANCEL:
        memberships_give_up(session, rpc->cancel->id);
        break;
    case COLLD__RPC__BODY_LEAVE:
        rank_rpc_leave(session, rpc->id, rpc->leave);
        break;
    case COLLD__RPC__BODY_SUBMIT:
        rank_rpc_submit(session, rpc->id, rpc->submit);
        break;
    case COLLD__RPC__BODY_FORGET:
        rank_rpc_forget(session, rpc->id, rpc->forget);
        break;
    case COLLD__RPC__BODY_REPORT:
        rank_rpc_report(session, rpc->id, rpc->report);
        break;
    case COLLD__RPC__BODY_ALLOCATE:
        memory_allocate(session, rpc->id, rpc->allocate);
        break;
    case COLLD__RPC__BODY_RESTORE:
        memory_restore(session, rpc->id, rpc->restore);
        break;
    case COLLD__RPC__BODY_DEPOSIT:
        memory_deposit(session, rpc->id);
        break;
    case COLLD__RPC__BODY_IMPORT:
        memory_import(session, rpc->id, rpc->import);
        break;
    case COLLD__RPC__BODY_RELEASE:
        memory_release(session, rpc->id, rpc->release);
        break;
    case COLLD__RPC__BODY_MAP_PEER:
        rank_rpc_map_peer(session, rpc->id, rpc->map_peer);
        break;
    case COLLD__RPC__BODY_ADD_POOL:
        pools_add(session, rpc->id, rpc->add_pool);
        break;
    case COLLD__RPC__BODY_QUERY:
        dispatch_topic(session, rpc->id, rpc->query);
        break;
    case COLLD__RPC__BODY_HELLO:
        session_expel(session, COLL_ERR_INVALID, "it said hello twice");
        break;
    default:
        session_refuse(session, rpc->id,
                       &(struct error){COLL_ERR_UNSUPPORTED,
                                       "colld " COLLD_VERSION " does not know this request"});
    }
}
