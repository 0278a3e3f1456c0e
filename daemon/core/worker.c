#include "daemon/core/worker.h"

#include <poll.h>

static struct {
    struct mailbox mailbox;
    pthread_t thread;
    bool stopping;
} worker;

static void *worker_run(UNUSED void *argument)
{
    for (;;) {
        if (mailbox_drain(&worker.mailbox))
            continue;
        if (worker.stopping)
            return NULL;
        poll(&(struct pollfd){.fd = worker.mailbox.fd, .events = POLLIN}, 1, -1);
    }
}

bool worker_start(void)
{
    return mailbox_init(&worker.mailbox) &&
           !thread_start(&worker.thread, "colld-worker", worker_run, NULL);
}

static void stop(UNUSED struct message *message)
{
    worker.stopping = true;
}

void worker_stop(void)
{
    static struct message message;
    worker_post(&message, stop);
    pthread_join(worker.thread, NULL);
    mailbox_clear(&worker.mailbox);
}

void worker_post(struct message *message, void (*run)(struct message *))
{
    mailbox_post(&worker.mailbox, message, run);
}
