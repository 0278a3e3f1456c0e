/*
 * For --busy-stream: keeps other streams of the rank's GPU busy, as an application that computes
 * meanwhile would. A thread of its own feeds them between start and stop, which the main thread
 * calls.
 */
#pragma once

#include "cli/bench/buffer.h"

#include <pthread.h>

struct background_load {
    struct bench_buffer buffer;
    void *streams[2];
    pthread_t thread;
    bool running;
    _Atomic bool stopping;
    int error;
};

/* Zero it first. It can be stopped even if this fails. */
bool background_load_start(struct background_load *load, const struct rank *rank);

/* Returns false if the GPU was not kept busy to the end. */
bool background_load_stop(struct background_load *load);
