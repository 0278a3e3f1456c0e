#include "daemon/ras/abort.h"

#include "daemon/comm/communicator.h"
#include "daemon/core/json.h"
#include "daemon/ras/selector.h"
#include "daemon/ras/snapshot.h"

static void error_aborted(struct error *err, const struct session *asker, const char *name)
{
    char shown[SHOWN_NAME_SIZE];
    error_format(err, COLL_ERR_ABORTED, "\"%s\": aborted with colld-ctl by uid %u on node %s",
                 text_escape(shown, sizeof shown, name), asker->user, service.node);
}

static json_t *abort_describe(const char *name, const char *id, uid_t user, const char *earlier)
{
    return json_pack("{s:i, s:o, s:s?, s:I, s:o}", "format", JSON_FORMAT, "name", json_text(name),
                     "id", id, "user", json_count(user), "earlier_error", json_text(earlier));
}

/* Only the asker's own, since a join has no id that would tell users' names apart. */
static struct membership *join_find(const struct session *asker, const char *name)
{
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (membership_is_in_rendezvous(membership) && session->user == asker->user && *name &&
                selector_matches(name, membership->name, &membership->labels, 0))
                return membership;
    return NULL;
}

static void abort_joins(struct session *session, uint64_t rpc_id, const char *name)
{
    struct error err;
    struct membership *membership = join_find(session, name);
    if (!membership) {
        char shown[SHOWN_NAME_SIZE];
        error_format(&err, COLL_ERR_INVALID,
                     "this node has no communicator \"%s\": see `colld-ctl status`",
                     text_escape(shown, sizeof shown, name));
        session_refuse(session, rpc_id, &err);
        return;
    }
    json_t *reply =
        describe_labels(abort_describe(name, NULL, session->user, NULL), &membership->labels);
    error_aborted(&err, session, name);
    for (; membership; membership = join_find(session, name))
        membership_cancel(membership, &err);
    session_reply_json(session, rpc_id, reply);
}

void abort_query(struct session *session, uint64_t rpc_id, const char *selector)
{
    struct error err = {COLL_ERR_INVALID, "several communicators have that name; give an id:"};
    struct communicator *chosen = NULL;
    char id[ID_TEXT_SIZE];
    unsigned matches = 0;
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        if (*selector && session_may_see(session, communicator->user) &&
            selector_picks(selector, communicator)) {
            text_append(err.text, sizeof err.text, " %s", id_format(id, communicator->rank_map.id));
            chosen = communicator;
            matches++;
        }
    }
    if (!chosen) {
        abort_joins(session, rpc_id, selector);
    } else if (matches > 1) {
        session_refuse(session, rpc_id, &err);
    } else {
        json_t *reply = abort_describe(chosen->name, id, chosen->user,
                                       chosen->err.status ? chosen->err.text : NULL);
        json_t *labelled = describe_labels(reply, &chosen->labels);
        error_aborted(&err, session,
                      *chosen->labels.description ? chosen->labels.description : chosen->name);
        communicator_fail(chosen, &err, true);
        session_reply_json(session, rpc_id, labelled);
    }
}
