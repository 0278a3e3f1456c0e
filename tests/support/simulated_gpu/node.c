/* Event nodes, which are added to a graph by hand. Each follows at most one point of its capture.
 */
#include "tests/support/simulated_gpu/simulator.h"

#include <string.h>

struct node *node_add(struct graph *graph, struct node node)
{
    struct node *added = simulator_alloc(sizeof *added);
    *added = node;
    list_append(&graph->nodes, &added->in_graph);
    return added;
}

static int event_node_add(struct node node, api_graph_node *handle, api_graph graph,
                          const api_graph_node *after, size_t count)
{
    ENTER(NEEDS_INIT);
    if (!graph || !node.event || count > 1)
        return count > 1 ? API_NOT_SUPPORTED : API_INVALID_VALUE;
    node.after = count ? after[0] : NULL;
    if (node.after)
        node.clock = node.after->clock;
    *handle = node_add(graph, node);
    return 0;
}

int cuGraphAddEventWaitNode(api_graph_node *handle, api_graph graph, const api_graph_node *after,
                            size_t count, api_event event)
{
    return event_node_add((struct node){.kind = NODE_WAIT, .event = event}, handle, graph, after,
                          count);
}

int cuGraphAddEventRecordNode(api_graph_node *handle, api_graph graph, const api_graph_node *after,
                              size_t count, api_event event)
{
    return event_node_add((struct node){.kind = NODE_RECORD, .event = event}, handle, graph, after,
                          count);
}

static int edge_replace(api_graph graph, struct node *to, size_t count, const struct node *old,
                        const struct node *new)
{
    ENTER(NEEDS_INIT);
    if (count != 1 || to->kind != NODE_RECORD)
        return API_NOT_SUPPORTED;
    if (!graph || to->after != old)
        return API_INVALID_VALUE;
    to->after = new;
    to->clock = new ? new->clock : (struct clock){0};
    return 0;
}

int cuGraphAddDependencies(api_graph graph, const api_graph_node *from, const api_graph_node *to,
                           size_t count)
{
    return edge_replace(graph, to[0], count, NULL, from[0]);
}

int cuGraphRemoveDependencies(api_graph graph, const api_graph_node *from, const api_graph_node *to,
                              size_t count)
{
    return edge_replace(graph, to[0], count, from[0], NULL);
}

/* Takes only a wait that follows all of the stream's work. */
int cuStreamUpdateCaptureDependencies(api_stream handle, api_graph_node *nodes, size_t count,
                                      unsigned flags)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (error || !stream->capture)
        return error ? error : CUDA_ILLEGAL_STATE;
    const struct node *wait = count == 1 ? nodes[0] : NULL;
    if (!wait || flags != API_CAPTURE_SET_DEPENDENCIES || wait->kind != NODE_WAIT ||
        memcmp(&wait->clock, &stream->clock, sizeof wait->clock) != 0)
        return API_NOT_SUPPORTED;
    return capture_append(stream, &(struct work){.kind = WORK_EVENT, .to = wait->event});
}
