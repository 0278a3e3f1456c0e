#include "libclient/nccl/comm/watchdog.h"

#include "base/mailbox.h"

#define INTERVAL_US (200 * 1000)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list watched = {&watched, &watched};
static bool running;

static bool watchdog_check(void)
{
    pthread_mutex_lock(&lock);
    list_for_each(struct ncclComm, comm, &watched, in_watchdog)
        communicator_verdict(comm);
    bool goes_on = running = !list_empty(&watched);
    pthread_mutex_unlock(&lock);
    return goes_on;
}

static void *watchdog_run(UNUSED void *argument)
{
    do
        usleep(INTERVAL_US);
    while (watchdog_check());
    return NULL;
}

/* A forked child has no thread, and its parent's communicators are void. */
static void fork_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    list_init(&watched);
    running = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, fork_in_child);
}

bool watchdog_add(ncclComm_t comm)
{
    pthread_t thread;
    pthread_mutex_lock(&lock);
    if (!running && (running = !thread_start(&thread, "collwatchdog", watchdog_run, NULL)))
        pthread_detach(thread);
    bool added = running;
    if (added)
        list_append(&watched, &comm->in_watchdog);
    pthread_mutex_unlock(&lock);
    return added;
}

void watchdog_remove(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    if (comm->connection->owner == getpid())
        list_remove(&comm->in_watchdog);
    pthread_mutex_unlock(&lock);
}
