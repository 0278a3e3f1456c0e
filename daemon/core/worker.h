/*
 * The worker thread runs whatever may take long, such as opening a GPU, importing or freeing
 * memory, and loading libfabric. That keeps the control loop and the engine responsive. Any thread
 * may post to it, and messages run in order.
 */
#pragma once

#include "base/mailbox.h"

bool worker_start(void);

/* Runs what was posted, then ends the thread. */
void worker_stop(void);

void worker_post(struct message *message, void (*run)(struct message *));
