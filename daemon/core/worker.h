/*
 * The thread for whatever may take long: opening a GPU, importing and freeing memory, loading
 * libfabric. It keeps such work away from the control loop and the engine.
 */
#pragma once

#include "base/mailbox.h"

bool worker_start(void);

/* Runs what was posted, then ends the thread. */
void worker_stop(void);

void worker_post(struct message *message, void (*run)(struct message *));
