#include "daemon/net/protocol/handoff.h"

#include "base/backoff.h"

#include <sys/eventfd.h>

bool handoff_init(struct handoff *handoff)
{
    *handoff = (struct handoff){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    list_init(&handoff->messages);
    return handoff->fd >= 0;
}

void handoff_clear(struct handoff *handoff)
{
    close_fd(&handoff->fd);
}

void handoff_alert(struct handoff *handoff)
{
    handoff->full = true;
    if (!handoff->asleep || !atomic_exchange(&handoff->asleep, false))
        return;
    eventfd_write(handoff->fd, 1);
    backoff_note_waking();
}

void handoff_post(struct handoff *handoff, struct message *message, void (*run)(struct message *))
{
    message->run = run;
    pthread_mutex_lock(&handoff->lock);
    list_append(&handoff->messages, &message->node);
    pthread_mutex_unlock(&handoff->lock);
    handoff_alert(handoff);
}

bool handoff_drain(struct handoff *handoff)
{
    if (handoff->may_be_rung) {
        eventfd_t ignored;
        handoff->asleep = handoff->may_be_rung = false;
        eventfd_read(handoff->fd, &ignored);
    }
    if (!atomic_load_explicit(&handoff->full, memory_order_relaxed))
        return false;
    struct list batch;
    handoff->full = false;
    pthread_mutex_lock(&handoff->lock);
    list_append(&handoff->messages, &batch); /* It takes the old head's place. */
    list_remove(&handoff->messages);
    pthread_mutex_unlock(&handoff->lock);
    list_for_each(struct message, message, &batch, node) {
        list_remove(&message->node);
        message->run(message);
    }
    return true;
}

bool handoff_may_sleep(struct handoff *handoff)
{
    handoff->asleep = handoff->may_be_rung = true;
    return !handoff->full;
}
