#include "daemon/engine/state/failure.h"

#include "daemon/engine/state/events.h"
#include "daemon/engine/state/thread.h"

#include <stdarg.h>
#include <stdio.h>

void engine_comm_fail(struct engine_comm *comm, const struct error *err)
{
    if (comm->failed)
        return;
    comm->failed = true;
    comm->to_control.err = *err;
    struct shm_header *header = comm->shm->header;
    atomic_store(&header->halted, 1);
    memcpy(header->text, err->text, strlen(err->text) + 1);
    atomic_store(&header->status, err->status);
    shm_wake(comm->shm, EVERY_MEMBER);
    net_comm_close(comm->net_comm);
    comm->net_comm = NULL;
    engine_thread_wake(comm);
    engine_comm_tell_failed(comm);
}

void engine_comm_fail_with(struct engine_comm *comm, coll_status status, const char *format, ...)
{
    struct error err = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err.text, sizeof err.text, format, arguments);
    va_end(arguments);
    engine_comm_fail(comm, &err);
}

bool engine_comm_begin_use(struct engine_comm *comm, enum daemon_use use)
{
    if (!comm->uses[use]++) {
        atomic_store_explicit(&comm->shm->header->in_use[use], 1, memory_order_relaxed);
        atomic_thread_fence(memory_order_seq_cst);
    }
    return !shm_halted(comm->shm);
}

void engine_comm_end_use(struct engine_comm *comm, enum daemon_use use)
{
    if (!--comm->uses[use])
        atomic_store_explicit(&comm->shm->header->in_use[use], 0, memory_order_release);
}
