#include "base/mailbox.h"

#include <signal.h>
#include <sys/eventfd.h>

bool mailbox_init(struct mailbox *mailbox)
{
    *mailbox = (struct mailbox){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    list_init(&mailbox->messages);
    return mailbox->fd >= 0;
}

void mailbox_clear(struct mailbox *mailbox)
{
    close_fd(&mailbox->fd);
}

void mailbox_post(struct mailbox *mailbox, struct message *message, void (*run)(struct message *))
{
    message->run = run;
    pthread_mutex_lock(&mailbox->lock);
    list_append(&mailbox->messages, &message->node);
    if (!atomic_exchange(&mailbox->full, true))
        eventfd_write(mailbox->fd, 1);
    pthread_mutex_unlock(&mailbox->lock);
}

bool mailbox_drain(struct mailbox *mailbox)
{
    if (!atomic_load_explicit(&mailbox->full, memory_order_relaxed))
        return false;
    struct list batch;
    eventfd_t ignored;
    pthread_mutex_lock(&mailbox->lock);
    list_append(&mailbox->messages, &batch); /* It takes the old head's place. */
    list_remove(&mailbox->messages);
    atomic_store(&mailbox->full, false);
    eventfd_read(mailbox->fd, &ignored);
    pthread_mutex_unlock(&mailbox->lock);
    list_for_each(struct message, message, &batch, node) {
        list_remove(&message->node);
        message->run(message);
    }
    return true;
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}
