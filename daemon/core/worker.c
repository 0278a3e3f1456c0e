#include "daemon/core/worker.h"

#include <poll.h>

static struct {
    struct mailbox mailbox;
    pthread_t thread;
    bool stopping;
} chores;

static void *chores_run(UNUSED void *argument)
{
    for (;;) {
        if (mailbox_drain(&chores.mailbox))
            continue;
        if (chores.stopping)
            return NULL;
        poll(&(struct pollfd){.fd = chores.mailbox.fd, .events = POLLIN}, 1, -1);
    }
}

bool chores_start(void)
{
    return mailbox_init(&chores.mailbox) &&
           !thread_start(&chores.thread, "colld-chores", chores_run, NULL);
}

static void stop(UNUSED struct message *message)
{
    chores.stopping = true;
}

void chores_stop(void)
{
    static struct message message;
    chores_post(&message, stop);
    pthread_join(chores.thread, NULL);
    mailbox_clear(&chores.mailbox);
}

void chores_post(struct message *message, void (*run)(struct message *))
{
    mailbox_post(&chores.mailbox, message, run);
}
