#include "libclient/nccl/comm/reaper.h"

#include "base/mailbox.h"

#include <collclient_private.h>
#include <stdatomic.h>

#define PATIENCE (200 * MILLISECOND)
#define POLL_US 500

struct reaper {
    coll_comm *joined;
    struct nccl_connection *connection;
};

static atomic_uint running;

static void reaper_disconnect(void *connection)
{
    connection_drop(connection);
}

static void *reaper_run(void *argument)
{
    struct reaper *reaper = argument;
    colld_comm_discard(reaper->joined, reaper_disconnect, &reaper->connection);
    free(reaper);
    running--;
    return NULL;
}

bool reaper_start(coll_comm *joined, struct nccl_connection *connection)
{
    pthread_t thread;
    struct reaper *reaper = malloc(sizeof *reaper);
    if (!reaper)
        return false;
    *reaper = (struct reaper){joined, connection};
    running++;
    if (thread_start(&thread, "collreaper", reaper_run, reaper)) {
        running--;
        free(reaper);
        return false;
    }
    pthread_detach(thread);
    return true;
}

void reapers_await(void)
{
    colld_lend_begin();
    for (uint64_t end = clock_now() + PATIENCE; running && clock_now() < end;)
        usleep(POLL_US);
    colld_lend_end();
}
