#include "daemon/core/worker.h"

#include <poll.h>

#define MOST_BYTES_IN_TURN (32 * MIB)

struct errand {
    struct message done, *message;
    struct account *account;
    pthread_t thread;
};

static struct {
    struct mailbox mailbox;
    pthread_t thread;
    unsigned errands;
    bool stopping;
} worker;

static void *worker_run(UNUSED void *argument)
{
    for (;;) {
        if (mailbox_drain(&worker.mailbox, UINT64_MAX))
            continue;
        if (worker.stopping && !worker.errands)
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

void worker_post_for(struct account *account, struct message *message,
                     void (*run)(struct message *))
{
    mailbox_post_to(&worker.mailbox, account_share(account, THREAD_WORKER), message, run);
}

static void errand_end(struct message *message)
{
    struct errand *errand = CONTAINER_OF(message, struct errand, done);
    pthread_join(errand->thread, NULL);
    mailbox_hold(&worker.mailbox, account_share(errand->account, THREAD_WORKER), false);
    worker.errands--;
    free(errand);
}

static void *errand_run(void *argument)
{
    struct errand *errand = argument;
    errand->message->run(errand->message);
    worker_post(&errand->done, errand_end);
    return NULL;
}

void worker_finish_freeing(struct account *account, uint64_t bytes, struct message *message,
                           void (*run)(struct message *))
{
    struct errand *errand = account && bytes > MOST_BYTES_IN_TURN ? malloc(sizeof *errand) : NULL;
    message->run = run;
    if (errand)
        *errand = (struct errand){.message = message, .account = account};
    if (!errand || thread_start(&errand->thread, "colld-free", errand_run, errand)) {
        free(errand);
        run(message);
        return;
    }
    mailbox_hold(&worker.mailbox, account_share(account, THREAD_WORKER), true);
    worker.errands++;
}
