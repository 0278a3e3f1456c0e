#include "libclient/p2p/watch.h"

#include "libclient/comm/failure.h"
#include "libclient/p2p/imports.h"
#include "libclient/p2p/network.h"

void p2p_begin_watching(struct coll_comm *comm)
{
    if (!comm->client->progress_thread.watches_kernels &&
        !atomic_exchange(&comm->client->progress_thread.watches_kernels, true))
        client_wake_progress_thread(comm->client);
}

void p2p_watch_call(const struct call *call)
{
    struct queue_kernels *kernels = &call->op_queue->kernels;
    kernels->longest_timeout_ms = max_u64(kernels->longest_timeout_ms, call->spec.timeout_ms);
    p2p_begin_watching(call->comm);
}

static void op_queue_ask_daemon(struct coll_comm *comm, const struct op_queue *op_queue)
{
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm_handle(comm);
    report.op_queue = op_queue->number;
    client_send(comm->client, RPC(REPORT), &report, NULL);
    comm_watch_daemon(comm, op_queue->kernels.watch.since);
}

/* The shortest of the calls that started together. Other op queues may overwrite their records. */
static uint64_t op_queue_timeout_ms(const struct kernel_log *log, const struct op_queue *op_queue,
                                    uint64_t calls)
{
    uint64_t end = shm_read(&log_progress(log, op_queue->number)->records);
    uint64_t shortest = op_queue->kernels.longest_timeout_ms;
    for (uint64_t back = 1; back <= calls; back++) {
        const struct kernel_record *record = &log->records[(end - back) % KERNEL_RECORDS];
        if (shm_read(&record->number) == end - back + 1 &&
            shm_read(&record->timeout_ms) < UINT32_MAX)
            shortest = min_u64(shortest, shm_read(&record->timeout_ms));
    }
    return shortest;
}

static bool op_queue_watch(struct coll_comm *comm, struct op_queue *op_queue, uint64_t now)
{
    const struct kernel_log *log = shm_kernel_log(&comm->shm, comm->member);
    uint64_t started = shm_read(&log_progress(log, op_queue->number)->started);
    uint64_t finished = shm_read(&log_progress(log, op_queue->number)->finished);
    struct kernel_watch *watch = &op_queue->kernels.watch;
    if (started <= finished)
        return false;
    if (watch->started != started)
        *watch = (struct kernel_watch){started, now, now + P2P_WATCH_INTERVAL / 2,
                                       op_queue_timeout_ms(log, op_queue, started - finished), 0};
    if (now >= watch->ask_at) {
        /* At first often, then as seldom as a heartbeat. */
        watch->ask_at = now + min_u64(now - watch->since, comm->client->rpc.heartbeat_interval);
        op_queue_ask_daemon(comm, op_queue);
    }
    if ((now - watch->since) / MILLISECOND >= watch->timeout_ms)
        comm_report_timeout(comm, op_queue->number, watch->timeout_ms);
    comm_ask_about_leaves(comm, &watch->leaves_seen);
    return true;
}

bool p2p_watch(struct coll_comm *comm)
{
    bool under_way = false;
    uint64_t now = clock_now();
    imports_follow(comm);
    network_rest(comm);
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        if (op_queue_has_kernels(comm, op_queue) && !shm_halted(&comm->shm))
            under_way |= op_queue_watch(comm, op_queue, now);
    return under_way;
}
