/* Keeps a second stream of the rank's GPU busy, as an application that computes meanwhile would. */
#pragma once

#include "cli/bench/rank.h"

#include <pthread.h>

struct bustle {
    struct buffer buffer;
    void *streams[2];
    pthread_t thread;
    bool running;
    _Atomic bool stopping;
    int error;
};

/* Zero it first. It can be stopped even if this fails. */
bool bustle_start(struct bustle *bustle, const struct rank *rank);

/* Returns false if the GPU was not kept busy to the end. */
bool bustle_stop(struct bustle *bustle);
