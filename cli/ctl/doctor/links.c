#include "cli/ctl/doctor/links.h"

#include "base/text.h"
#include "cli/ctl/doctor/finding.h"
#include "proto/rpc.h"

#include <string.h>

#define LINKS_TIME (20 * SECOND)
#define SLOW_FACTOR 4 /* the job's own traffic disturbs the rates, so a small gap means nothing */
#define MOST_DETAILS 8

/* By daemon: the node's name, address and ranks. */
static json_t *other_nodes(const struct comm_view *comm, const char *own_daemons)
{
    json_t *nodes = json_object();
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        const json_t *snapshot = comm->ranks[rank].snapshot;
        const char *daemon = text_at(snapshot, "daemon");
        if (!snapshot || text_is_among(daemon, own_daemons))
            continue;
        if (!json_object_get(nodes, daemon))
            json_object_set_new(nodes, daemon,
                                json_pack("{s:s, s:s, s:[]}", "node", text_at(snapshot, "node"),
                                          "address", text_at(snapshot, "address"), "ranks"));
        json_array_append_new(json_object_get(json_object_get(nodes, daemon), "ranks"),
                              json_integer(rank));
    }
    return nodes;
}

static void link_ping(json_t *link, const struct invocation *invocation)
{
    char topic[512];
    snprintf(topic, sizeof topic, "ping %s", text_at(link, "address"));
    json_auto_t *ping = NULL;
    if (!*text_at(link, "address") || command_query(invocation, topic, RPC_TIMEOUT, &ping))
        ping = json_pack("{s:s}", "error", "its daemon cannot be asked");
    json_object_update_new(link, json_pack("{s:O?, s:O?, s:O?}", "gb_per_s",
                                           json_object_get(ping, "gb_per_s"), "round_trip_us",
                                           json_object_get(ping, "round_trip_us"), "error",
                                           json_object_get(ping, "error")));
}

static void say_link(char *text, const json_t *link)
{
    say(text, "the link to node %s ", text_at(link, "node"));
    if (is_set_at(link, "error"))
        say(text, "could not be measured: %s", text_at(link, "error"));
    else
        say(text, "carries %.3g GB/s, with a round trip of %.0f us", real_at(link, "gb_per_s"),
            real_at(link, "round_trip_us"));
}

static void link_judge(const json_t *link, const json_t *best, const struct comm_view *comm,
                       json_t *findings)
{
    if (is_set_at(link, "error") ||
        SLOW_FACTOR * real_at(link, "gb_per_s") >= real_at(best, "gb_per_s"))
        return;
    json_t *ranks = json_object_get(link, "ranks");
    char text[SENTENCE_SIZE] = "", detail[SENTENCE_SIZE] = "";
    say(text, "the link to node %s, with ", text_at(link, "node"));
    say_ranks(text, comm, ranks);
    say(text, " of \"%s\", is slow", comm->name);
    say(detail, "it carries %.3g GB/s, and the link to node %s %.3g GB/s",
        real_at(link, "gb_per_s"), text_at(best, "node"), real_at(best, "gb_per_s"));
    finding_add_detail(finding_add(findings, "slow-link", comm, json_incref(ranks), text), detail);
}

static void links_report(const json_t *links, size_t left_out, const struct comm_view *comm,
                         json_t *finding, json_t *findings)
{
    size_t i, before = json_array_size(findings);
    const json_t *link, *best = NULL;
    json_array_foreach(links, i, link) {
        char text[SENTENCE_SIZE] = "";
        best = real_at(link, "gb_per_s") > real_at(best, "gb_per_s") ? link : best;
        say_link(text, link);
        if (i < MOST_DETAILS)
            finding_add_detail(finding, text);
    }
    json_array_foreach(links, i, link)
        link_judge(link, best, comm, findings);
    if (left_out)
        finding_add_detail(finding, "there was no time to measure the links to the other nodes");
    if (best && json_array_size(findings) == before)
        finding_add_detail(finding, "no link stands out; if these rates are low for your network, "
                                    "this node's own link is the slow one");
}

static void comm_measure(const struct invocation *invocation, const struct comm_view *comm,
                         const char *own_daemons, json_t *finding, json_t *findings)
{
    json_auto_t *nodes = other_nodes(comm, own_daemons), *links = json_array();
    uint64_t deadline = clock_now() + LINKS_TIME;
    const char *daemon;
    json_t *link;
    json_object_foreach(nodes, daemon, link) {
        if (clock_now() > deadline)
            break;
        link_ping(link, invocation);
        json_array_append(links, link);
    }
    json_object_set(finding, "links", links);
    links_report(links, json_object_size(nodes) - json_array_size(links), comm, finding, findings);
}

static bool finding_blames_network(const json_t *finding)
{
    const char *kind = text_at(finding, "kind");
    return !strcmp(kind, "network") ||
           (!strcmp(kind, "waiting") && !json_array_size(json_object_get(finding, "ranks")));
}

void links_measure(const struct invocation *invocation, const struct snapshot_index *index,
                   const char *own_daemons, json_t *findings)
{
    size_t i;
    json_t *finding;
    json_array_foreach(findings, i, finding) {
        const struct comm_view *comm = snapshot_index_find(index, text_at(finding, "id"));
        if (comm && count_at(comm->snapshot, "nodes") > 1 && finding_blames_network(finding)) {
            comm_measure(invocation, comm, own_daemons, finding, findings);
            return;
        }
    }
}
