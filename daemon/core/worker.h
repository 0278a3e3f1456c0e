/*
 * The worker thread runs whatever may take long, such as opening a GPU, importing or freeing
 * memory, and loading libfabric. That keeps the control loop and the engine responsive. Any thread
 * may post to it. Users take turns, and each one's messages run in order. The daemon's own come
 * first.
 */
#pragma once

#include "daemon/core/quota.h"

bool worker_start(void);

/* Runs what was posted, then ends the thread. */
void worker_stop(void);

void worker_post(struct message *message, void (*run)(struct message *));

/* The account may be NULL. */
void worker_post_for(struct account *account, struct message *message,
                     void (*run)(struct message *));

/*
 * For a message that is running, and is about to free so many bytes. Much takes long and cannot be
 * divided, so then the rest runs on a thread of its own, and only this user's messages wait for it.
 */
void worker_finish_freeing(struct account *account, uint64_t bytes, struct message *message,
                           void (*run)(struct message *));
