/*
 * Messages to a thread that mostly polls, delivered in order. Unlike a mailbox, it costs a system
 * call only while that thread sleeps. Any thread may post, and one drains.
 */
#pragma once

#include "base/mailbox.h"

struct handoff {
    _Alignas(64) pthread_mutex_t lock;
    struct list messages;
    _Atomic bool full, asleep;
    bool may_be_rung; /* the draining thread's */
    int fd;
};

/* handoff_clear() must follow, after a failure too. */
bool handoff_init(struct handoff *handoff);
void handoff_clear(struct handoff *handoff);

void handoff_post(struct handoff *handoff, struct message *message, void (*run)(struct message *));

/* Ends a sleep, or prevents the next. */
void handoff_alert(struct handoff *handoff);

/* Runs the messages that wait. Returns whether there were any, or an alert; very cheap if not. */
bool handoff_drain(struct handoff *handoff);

/* If it returns true, fd turns readable when there is something to drain. */
bool handoff_may_sleep(struct handoff *handoff);
