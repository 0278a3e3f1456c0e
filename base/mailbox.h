/*
 * Messages between threads. Any thread may post, and one drains. Posting cannot fail, because the
 * sender supplies the memory, which must last until the message has run.
 *
 * A message may be posted to a *share*, such as one user's. The shares take turns, a message each,
 * and each keeps its order. Messages without a share come before all others.
 *
 * This module also starts threads.
 */
#pragma once

#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct message {
    struct list node;
    void (*run)(struct message *message);
};

/* It serves one mailbox, whose lock guards it. */
struct mailbox_share {
    struct list in_turns, messages;
    bool is_held;
};

struct mailbox {
    pthread_mutex_t lock;
    struct mailbox_share own;
    struct list turns; /* the shares with messages that may run */
    _Atomic bool full; /* there are some */
    int fd;            /* readable while it is full */
};

bool mailbox_init(struct mailbox *mailbox);
void mailbox_clear(struct mailbox *mailbox);
void mailbox_share_init(struct mailbox_share *share);

void mailbox_post(struct mailbox *mailbox, struct message *message, void (*run)(struct message *));

/* The share may be NULL. */
void mailbox_post_to(struct mailbox *mailbox, struct mailbox_share *share, struct message *message,
                     void (*run)(struct message *));

/* For a message that is running: it runs again in the share's next turn. */
void mailbox_repeat(struct mailbox *mailbox, struct mailbox_share *share, struct message *message);

/* While a share is held, none of its messages starts. Only the draining thread may begin that. */
void mailbox_hold(struct mailbox *mailbox, struct mailbox_share *share, bool is_held);

/* Runs messages until none is left or the time has passed. Returns whether any ran; cheap if not.
 */
bool mailbox_drain(struct mailbox *mailbox, uint64_t nanoseconds);

/* Starts a thread with all signals blocked. Returns 0 or an error number. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
