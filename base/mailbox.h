/*
 * Messages between threads, delivered in order. Any thread may post, and one drains. Posting cannot
 * fail, because the sender supplies the memory, which must last until the message has run. This
 * module also starts threads.
 */
#pragma once

#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct message {
    struct list node;
    void (*run)(struct message *message);
};

struct mailbox {
    pthread_mutex_t lock;
    struct list messages;
    _Atomic bool full; /* it has messages */
    int fd;            /* readable while there are messages */
};

bool mailbox_init(struct mailbox *mailbox);
void mailbox_clear(struct mailbox *mailbox);

void mailbox_post(struct mailbox *mailbox, struct message *message, void (*run)(struct message *));

/* Runs the messages that are waiting. Returns whether there were any; very cheap if not. */
bool mailbox_drain(struct mailbox *mailbox);

/* Starts a thread with all signals blocked. Returns 0 or an error number. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
