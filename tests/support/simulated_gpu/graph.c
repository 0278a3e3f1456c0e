/* Graphs, their replay on one stream per lane, and the user objects that they keep alive. */
#include "tests/support/simulated_gpu/simulator.h"

struct user_object {
    void (*destroy)(void *);
    void *argument;
    unsigned references;
};

struct executable {
    struct graph *graph;             /* its own copy */
    struct stream *lanes[MAX_LANES]; /* but the first, which is the stream it is launched on */
    struct stream *recorder;         /* gathers what each record node follows */
    struct mark last_launch;
};

/* Calls a function on another thread, once the mark is reached. */
static void call_later(struct mark mark, void (*function)(void *), void *argument)
{
    struct stream *stream = stream_create(NULL, false);
    stream_append_after(stream, mark);
    stream_append(stream, &(struct work){.kind = WORK_CALL, .function = function, .to = argument});
    stream_destroy(stream);
}

static void object_release(struct user_object *object, unsigned count)
{
    object->references -= count;
    if (object->references)
        return;
    call_later((struct mark){0}, object->destroy, object->argument);
    free(object);
}

int cuUserObjectCreate(api_user_object *handle, void *argument, void (*destroy)(void *),
                       unsigned count, unsigned flags)
{
    ENTER(NEEDS_INIT);
    if (!destroy || !count || flags != API_USER_OBJECT_NO_SYNC)
        return API_INVALID_VALUE;
    struct user_object *object = simulator_alloc(sizeof *object);
    *object = (struct user_object){destroy, argument, count};
    *handle = object;
    return 0;
}

int cuUserObjectRelease(api_user_object handle, unsigned count)
{
    ENTER(NEEDS_INIT);
    struct user_object *object = handle;
    if (!count || count > object->references)
        return API_INVALID_VALUE;
    object_release(object, count);
    return 0;
}

struct graph *graph_create(void)
{
    static uint64_t last_id;
    struct graph *graph = simulator_alloc(sizeof *graph);
    graph->id = ++last_id;
    list_init(&graph->works);
    list_init(&graph->nodes);
    return graph;
}

void graph_append(struct graph *graph, unsigned lane, const struct work *work)
{
    struct work *copy = simulator_alloc(sizeof *copy);
    *copy = *work;
    copy->lane = lane;
    copy->serial = ++graph->work_count;
    list_append(&graph->works, &copy->node);
}

static void graph_retain(struct graph *graph, struct user_object *object)
{
    struct user_object **objects =
        reallocarray(graph->objects, graph->object_count + 1, sizeof(void *));
    if (!objects)
        abort();
    graph->objects = objects;
    objects[graph->object_count++] = object;
    object->references++;
}

void graph_free(struct graph *graph)
{
    list_for_each(struct work, work, &graph->works, node)
        free(work);
    list_for_each(struct node, node, &graph->nodes, in_graph)
        free(node);
    for (size_t i = 0; i < graph->object_count; i++)
        object_release(graph->objects[i], 1);
    free(graph->objects);
    free(graph);
}

int cuGraphRetainUserObject(api_graph graph, api_user_object object, unsigned count, unsigned flags)
{
    ENTER(NEEDS_INIT);
    if (!graph || !object || !count)
        return API_INVALID_VALUE;
    graph_retain(graph, object);
    if (flags & API_USER_OBJECT_MOVE)
        object_release(object, count);
    return 0;
}

int cuGraphDestroy(api_graph handle)
{
    ENTER(NEEDS_INIT);
    struct graph *graph = handle;
    if (!graph || !list_empty(&graph->node))
        return graph ? CUDA_ILLEGAL_STATE : API_INVALID_VALUE;
    graph_free(graph);
    return 0;
}

int cuGraphInstantiateWithFlags(api_executable *handle, api_graph original,
                                UNUSED unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    const struct graph *graph = original;
    if (!graph)
        return API_INVALID_VALUE;
    struct executable *executable = simulator_alloc(sizeof *executable);
    executable->graph = graph_create();
    list_for_each(struct work, work, &graph->works, node)
        graph_append(executable->graph, work->lane, work);
    list_for_each(struct node, node, &graph->nodes, in_graph)
        if (node->kind == NODE_RECORD)
            node_add(executable->graph, *node);
    for (size_t i = 0; i < graph->object_count; i++)
        graph_retain(executable->graph, graph->objects[i]);
    for (unsigned lane = 1; lane < graph->lane_count; lane++)
        executable->lanes[lane] = stream_create(graph->contexts[lane], false);
    *handle = executable;
    return 0;
}

static void executable_replay(struct executable *executable, struct stream *stream)
{
    /* Not before, since a stream is a thread, and a program may keep thousands of graphs. */
    if (!executable->recorder && !list_empty(&executable->graph->nodes))
        executable->recorder = stream_create(stream->context, false);
    /* Launches of one executable never overlap. */
    struct mark start = stream_append_after(stream, executable->last_launch);
    for (unsigned lane = 1; lane < MAX_LANES && executable->lanes[lane]; lane++)
        stream_append_after(executable->lanes[lane], start);

    const struct graph *graph = executable->graph;
    CLEANUP(free_pointer)
    struct mark *marks = simulator_alloc((graph->work_count + 1) * sizeof *marks);
    list_for_each(struct work, work, &graph->works, node) {
        struct stream *lane = work->lane ? executable->lanes[work->lane] : stream;
        if (work->kind == WORK_AFTER)
            stream_append_after(lane, marks[work->after.serial]);
        else if (work->kind == WORK_EVENT)
            marks[work->serial] = stream_append_after(lane, ((struct event *)work->to)->mark);
        else
            marks[work->serial] = stream_append(lane, work);
    }
    list_for_each(struct node, record, &graph->nodes, in_graph) {
        for (unsigned lane = 0; lane < MAX_LANES; lane++)
            stream_append_after(executable->recorder, marks[record->clock.lanes[lane]]);
        record->event->mark = stream_mark(executable->recorder);
    }
    executable->last_launch = stream_mark(stream);
}

int cuGraphLaunch(api_executable executable, api_stream handle)
{
    ENTER(NEEDS_CONTEXT);
    launch_wait();
    struct stream *stream = NULL;
    int error = executable ? stream_resolve(handle, &stream) : API_INVALID_VALUE;
    if (!error)
        error = capture_forbid_stream(stream);
    if (!error)
        error = stream_submit(stream, NULL);
    if (!error)
        executable_replay(executable, stream);
    return error;
}

static void executable_free(void *argument)
{
    struct executable *executable = argument;
    pthread_mutex_lock(&simulator_lock);
    for (unsigned lane = 1; lane < MAX_LANES && executable->lanes[lane]; lane++)
        stream_destroy(executable->lanes[lane]);
    if (executable->recorder)
        stream_destroy(executable->recorder);
    graph_free(executable->graph);
    free(executable);
    pthread_mutex_unlock(&simulator_lock);
}

int cuGraphExecDestroy(api_executable handle)
{
    ENTER(NEEDS_INIT);
    struct executable *executable = handle;
    if (!executable)
        return API_INVALID_VALUE;
    call_later(executable->last_launch, executable_free, executable);
    return 0;
}
