#include "base/mailbox.h"

#include <signal.h>
#include <sys/eventfd.h>

bool mailbox_init(struct mailbox *mailbox)
{
    *mailbox = (struct mailbox){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    mailbox_share_init(&mailbox->own);
    list_init(&mailbox->turns);
    return mailbox->fd >= 0;
}

void mailbox_clear(struct mailbox *mailbox)
{
    close_fd(&mailbox->fd);
}

void mailbox_share_init(struct mailbox_share *share)
{
    list_init(&share->in_turns);
    list_init(&share->messages);
    share->is_held = false;
}

/* Takes note of a change to the share, and unlocks. */
static void mailbox_settle(struct mailbox *mailbox, struct mailbox_share *share)
{
    if (share->is_held || list_empty(&share->messages))
        list_remove(&share->in_turns);
    else if (list_empty(&share->in_turns))
        list_append(share == &mailbox->own ? mailbox->turns.next : &mailbox->turns,
                    &share->in_turns);
    bool full = !list_empty(&mailbox->turns);
    if (atomic_exchange(&mailbox->full, full) != full)
        full ? eventfd_write(mailbox->fd, 1) : eventfd_read(mailbox->fd, &(eventfd_t){0});
    pthread_mutex_unlock(&mailbox->lock);
}

void mailbox_post_to(struct mailbox *mailbox, struct mailbox_share *share, struct message *message,
                     void (*run)(struct message *))
{
    share = share ? share : &mailbox->own;
    message->run = run;
    pthread_mutex_lock(&mailbox->lock);
    list_append(&share->messages, &message->node);
    mailbox_settle(mailbox, share);
}

void mailbox_post(struct mailbox *mailbox, struct message *message, void (*run)(struct message *))
{
    mailbox_post_to(mailbox, NULL, message, run);
}

void mailbox_repeat(struct mailbox *mailbox, struct mailbox_share *share, struct message *message)
{
    pthread_mutex_lock(&mailbox->lock);
    list_append(share->messages.next, &message->node);
    mailbox_settle(mailbox, share);
}

void mailbox_hold(struct mailbox *mailbox, struct mailbox_share *share, bool is_held)
{
    pthread_mutex_lock(&mailbox->lock);
    share->is_held = is_held;
    mailbox_settle(mailbox, share);
}

static struct message *mailbox_take(struct mailbox *mailbox)
{
    if (!atomic_load_explicit(&mailbox->full, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&mailbox->lock);
    struct mailbox_share *share = CONTAINER_OF(mailbox->turns.next, struct mailbox_share, in_turns);
    struct message *message = CONTAINER_OF(share->messages.next, struct message, node);
    list_remove(&message->node);
    list_remove(&share->in_turns);
    mailbox_settle(mailbox, share);
    return message;
}

bool mailbox_drain(struct mailbox *mailbox, uint64_t nanoseconds)
{
    struct message *message = mailbox_take(mailbox);
    if (!message)
        return false;
    uint64_t start = clock_now();
    do
        message->run(message);
    while (clock_now() - start < nanoseconds && (message = mailbox_take(mailbox)));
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
