/*
 * The state of the engine's thread, as far as the modules beneath its loop need it. There is one
 * for the process. Only the mailboxes may be used from other threads.
 */
#pragma once

#include "daemon/engine/state/state.h"

extern struct engine_thread {
    struct mailbox mailbox, *control; /* its own, and the control loop's */
    struct net *net;                  /* NULL until a communicator spans nodes */
    int doorbells;                    /* an epoll set */
    struct list awake;                /* the engine comms that it polls */
    uint32_t comm_count, parked;
} engine_thread;

/* Returns false if the doorbell cannot be watched. Call engine_thread_remove() either way. */
bool engine_thread_add(struct engine_comm *comm);
void engine_thread_remove(struct engine_comm *comm);

/* Has the thread poll the engine comm again, if it was parked. */
void engine_thread_wake(struct engine_comm *comm);
