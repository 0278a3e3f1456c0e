/* Trials that are captured once and replayed with fresh inputs. */
#pragma once

#include "tests/libclient/gpu/device.h"

struct graph {
    struct trial *trials;
    size_t count;
    void *executable;
};

/* Captures the recipes on the first stream, which must leave their buffers untouched. */
void graph_capture(struct graph *graph, struct test_rank *self, const struct recipe *recipes,
                   size_t count, bool grouped);

/* The same in two steps, of which only the first waits for the GPU. */
void graph_prepare(struct graph *graph, struct test_rank *self, const struct recipe *recipes,
                   size_t count);
void graph_record(struct graph *graph, bool grouped);

void graph_destroy(struct graph *graph);

void graph_refill(struct graph *graph);
void graph_launch(struct graph *graph);

/* Waits for the first stream. */
void graph_check(struct graph *graph);
