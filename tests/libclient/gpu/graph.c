#include "tests/libclient/gpu/graph.h"

void graph_prepare(struct graph *graph, struct test_rank *self, const struct recipe *recipes,
                   size_t count)
{
    *graph = (struct graph){trials_allocate(count), count, NULL};
    for (size_t i = 0; i < count; i++) {
        struct recipe recipe = recipes[i];
        recipe.mode = &mode_stream;
        trial_prepare(&graph->trials[i], self, &recipe);
    }
}

void graph_record(struct graph *graph, bool grouped)
{
    CHECK_GPU(device.driver->capture_begin(device.streams[0]));
    if (grouped)
        CHECK_OK(coll_group_start());
    for (size_t i = 0; i < graph->count; i++)
        CHECK_OK(trial_start(&graph->trials[i]));
    if (grouped)
        CHECK_OK(coll_group_end());
    CHECK_GPU(device.driver->capture_end(device.streams[0], &graph->executable));
}

void graph_capture(struct graph *graph, struct test_rank *self, const struct recipe *recipes,
                   size_t count, bool grouped)
{
    graph_prepare(graph, self, recipes, count);
    graph_record(graph, grouped);
    for (size_t i = 0; i < count; i++)
        trial_check_untouched(&graph->trials[i]);
}

void graph_destroy(struct graph *graph)
{
    CHECK_GPU(device.driver->graph_destroy(graph->executable));
    for (size_t i = 0; i < graph->count; i++)
        trial_release(&graph->trials[i]);
    free(graph->trials);
}

void graph_refill(struct graph *graph)
{
    for (size_t i = 0; i < graph->count; i++)
        trial_refill(&graph->trials[i]);
}

void graph_launch(struct graph *graph)
{
    CHECK_GPU(device.driver->graph_launch(graph->executable, device.streams[0]));
}

void graph_check(struct graph *graph)
{
    for (size_t i = 0; i < graph->count; i++) {
        CHECK_OK(trial_wait(&graph->trials[i]));
        trial_check(&graph->trials[i]);
    }
}
