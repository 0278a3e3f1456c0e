#include "libclient/p2p/enqueue.h"

#include "gpu/api.h"
#include "libclient/call/gpu_work.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/launch.h"
#include "libclient/p2p/network.h"
#include "libclient/p2p/staging.h"
#include "libclient/p2p/watch.h"

/* Only 32 bits of a serial are compared, so that of a long idle op queue would seem to be ahead. */
static void serial_catch_up(const struct call *call)
{
    const struct op_queue *op_queue = call->op_queue;
    struct kernel_log *log = shm_kernel_log(&call->comm->shm, call->comm->member);
    if (call->kernel.serial - op_queue->kernels.serial > INT32_MAX / 2 &&
        op_queue_kernels_passed(call->comm, op_queue, op_queue->kernels.serial))
        __atomic_store_n(&log_progress(log, op_queue->number)->serial, call->kernel.serial - 1,
                         __ATOMIC_RELAXED);
}

static uint32_t call_distance(const struct call *call)
{
    const struct coll_comm *comm = call->comm;
    uint32_t number = call->op_queue->number, peer = op_queue_peer(number);
    if (number == COLLECTIVE_OP_QUEUE)
        return 0;
    uint32_t ahead = op_queue_receives(number) ? comm->rank - peer : peer - comm->rank;
    return 1 + (ahead < comm->size ? ahead : ahead + comm->size);
}

coll_status p2p_start(struct call *call, struct error *err)
{
    struct op_queue *op_queue = call->op_queue;
    if (op_queue_crosses_nodes(op_queue) && network_prepare_kernel(call, err))
        return err->status;
    call->stream.in_kernel = true;
    call->kernel.ticket = op_queue->tickets;
    call->kernel.distance = call_distance(call);
    call->kernel.follows_host = false;
    call->kernel.serial = 0;
    staging_decide(call);
    exports_offer(call);
    p2p_watch_call(call);
    if (call->stream.capture)
        return COLL_OK;
    uint32_t refused = atomic_load_explicit(&op_queue->head->refused, memory_order_relaxed);
    call->kernel.follows_host = op_queue->kernels.host_events != op_queue->tickets + refused;
    op_queue->kernels.host_events = op_queue->tickets + refused;
    call->kernel.serial = ++call->comm->streams.calls_enqueued;
    serial_catch_up(call);
    op_queue->kernels.serial = call->kernel.serial;
    return COLL_OK;
}

static uint64_t call_graph(const struct call *call)
{
    return call->stream.capture ? call->stream.capture->id : 0;
}

static int compare_numbers(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/*
 * Launches that follow each other on a stream cannot deadlock if all ranks cut the same order.
 * Transfers go by their distance, and collectives come last.
 */
static int compare_partners(const struct call *a, const struct call *b)
{
    return compare_numbers((uintptr_t)a->comm->device, (uintptr_t)b->comm->device)
               ?: compare_numbers(call_graph(a), call_graph(b))
               ?: compare_numbers(!a->kernel.distance, !b->kernel.distance)
               ?: compare_numbers(a->comm->id, b->comm->id)
               ?: compare_numbers(a->kernel.distance, b->kernel.distance);
}

static int compare_calls(const void *left, const void *right)
{
    const struct call *a = *(struct call *const *)left, *b = *(struct call *const *)right;
    return compare_partners(a, b)
               ?: compare_numbers((uintptr_t)a->op_queue, (uintptr_t)b->op_queue)
               ?: compare_numbers(a->stream.wave, b->stream.wave);
}

/* A large group has few op queues. So it sorts only the first calls of their runs in one graph. */
static void calls_sort(struct call **calls, size_t count)
{
    size_t runs = 0, end = count;
    for (size_t i = 0; i < count; i++) {
        struct call *call = calls[i], *latest = call->stream.wave ? call->op_queue->latest : NULL;
        call->kernel.previous = call->kernel.last = NULL;
        if (latest && call_graph(latest) == call_graph(call)) {
            call->kernel.previous = latest->kernel.last;
            latest->kernel.last = call;
        } else {
            calls[runs++] = call->op_queue->latest = call->kernel.last = call;
        }
    }
    qsort(calls, runs, sizeof(struct call *), compare_calls);
    while (runs)
        for (struct call *call = calls[--runs]->kernel.last; call; call = call->kernel.previous)
            calls[--end] = call;
}

/* Marks mean nothing to a captured call. */
static uint64_t call_stream_id(const struct call *call)
{
    return call->stream.capture ? 0 : call->device->driver->stream_identify(call->spec.stream);
}

/*
 * Waits for the op queue's last launch, unless `waited` says that the stream has just done so. A
 * wait for the stream's own event would keep the next kernel from starting early.
 */
static int mark_await(const struct call *call, const struct launch_mark **waited, void *stream,
                      uint64_t stream_id)
{
    const struct launch_mark *mark = call->op_queue->kernels.mark;
    if (!mark || mark == *waited || call->stream.capture)
        return 0;
    *waited = mark;
    if (launch_mark_is_on(mark, stream_id))
        return 0;
    return call->device->driver->stream_wait_event(stream, mark->event);
}

static int mark_new(struct coll_comm *comm, void *stream, uint64_t stream_id,
                    struct launch_mark **result)
{
    struct launch_mark *found = NULL;
    list_for_each(struct launch_mark, mark, &comm->p2p->marks, node)
        found = mark->users ? found : mark;
    if (!found) {
        if (!(found = calloc(1, sizeof *found)))
            return API_OUT_OF_MEMORY;
        int error = comm->device->driver->event_create(&found->event);
        if (error) {
            free(found);
            return error;
        }
        list_append(&comm->p2p->marks, &found->node);
    }
    *result = found;
    found->stream = stream_id;
    berths_mark(comm, found);
    return comm->device->driver->event_record(found->event, stream);
}

/* Only the first call of each op queue counts. A communicator's calls share one event. */
static int marks_set(struct call *const *calls, size_t count, void *stream, uint64_t stream_id)
{
    struct launch_mark *mark = NULL;
    int error = 0;
    for (size_t i = 0; i < count; i++) {
        struct launch_mark **own = &calls[i]->op_queue->kernels.mark;
        if (*own)
            (*own)->users--;
        *own = NULL;
    }
    for (size_t i = 0; !error && i < count; i++) {
        struct call *call = calls[i];
        if (!i || call->comm != calls[i - 1]->comm)
            error = mark_new(call->comm, stream, stream_id, &mark);
        if (error || call->stream.wave)
            continue;
        call->op_queue->kernels.mark = mark;
        mark->users++;
    }
    return error;
}

/* Whether no earlier call has the same stream. */
static bool stream_is_new(struct call *const *calls, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (calls[i]->spec.stream == calls[index]->spec.stream)
            return false;
    return true;
}

static int streams_join(struct call *const *calls, size_t count, bool before)
{
    void *stream = calls[0]->spec.stream;
    int error = 0;
    for (size_t i = 1; !error && i < count; i++) {
        void *other = calls[i]->spec.stream;
        if (other != stream && stream_is_new(calls, i))
            error = side_streams_join(call_side_streams(calls[i]), calls[i]->device,
                                      before ? other : stream, before ? stream : other);
    }
    return error;
}

/* A communicator's sends and receives are next to each other, and before all collectives. */
static int calls_book_berths(struct call *const *calls, size_t count, uint64_t stream_id)
{
    int error = 0;
    for (size_t first = 0, end = 1;
         !error && first < count && call_strand(calls[first]) != STRAND_COLLECTIVES;
         first = end++) {
        while (end < count && calls[end]->comm == calls[first]->comm)
            end++;
        if (calls[first]->comm->nodes > 1)
            error = berths_book(calls + first, end - first, calls[0]->spec.stream, stream_id);
    }
    return error;
}

static int calls_follow(struct call *const *calls, size_t count, uint64_t stream_id)
{
    const struct launch_mark *waited = NULL;
    int error = calls_book_berths(calls, count, stream_id);
    for (size_t i = 0; !error && i < count; i++) {
        if (calls[i]->stream.wave)
            continue;
        error = mark_await(calls[i], &waited, calls[0]->spec.stream, stream_id);
        if (!error && calls[i]->stream.follows_replays)
            error = replay_order_follow(calls[i]);
    }
    return error ? error : streams_join(calls, count, true);
}

static int calls_precede(struct call *const *calls, size_t count, uint64_t stream_id)
{
    void *stream = calls[0]->spec.stream;
    int error = calls[0]->stream.capture ? 0 : marks_set(calls, count, stream, stream_id);
    for (size_t i = 0; !error && i < count; i++) {
        struct call *call = calls[i];
        void *own = call->spec.stream;
        call->spec.stream = stream;
        if (!call->stream.wave && call->stream.capture)
            error = capture_pass(call) ?: berths_record(call, stream);
        else if (!call->stream.wave && call->stream.follows_replays)
            error = replay_order_precede(call);
        call->spec.stream = own;
    }
    return error ? error : streams_join(calls, count, false);
}

static int calls_reserve_staging(struct call *const *calls, size_t count)
{
    int error = 0;
    if (!calls_are_staged(calls, count))
        return 0;
    for (size_t i = 0; !error && i < count; i++)
        error = calls[i]->stream.wave ? 0 : staging_reserve(calls + i, count - i);
    return error;
}

/* The kernel cannot say that a staged call is done, so the stream does. */
static int call_finish_staged(struct call *call, void *stream)
{
    struct kernel_progress *progress =
        log_progress(call->comm->p2p->table.log, call->op_queue->number);
    int error = staging_copy_out(call, stream);
    if (error || !call->kernel.serial)
        return error;
    return call->device->driver->stream_write32(stream, &progress->serial,
                                                (uint32_t)call->kernel.serial);
}

static int calls_launch(struct call *const *calls, size_t count, enum launch_kind kind,
                        void *stream)
{
    if (!calls_are_staged(calls, count))
        return launch_calls(calls, count, kind, stream);
    /* An earlier call in another lane may still have to write the input. */
    int error = launch_calls(calls, count, LAUNCH_ONLY_WAITS, stream);
    for (size_t i = 0; !error && i < count; i++)
        error = staging_copy_in(calls[i], stream);
    if (!error)
        error = launch_calls(calls, count, kind, stream);
    for (size_t i = 0; !error && i < count; i++)
        error = call_finish_staged(calls[i], stream);
    return error;
}

struct strand_cursor {
    struct call **next, **end;
    void *stream;
};

static int strand_launch_next(struct strand_cursor *strand, void *home)
{
    struct call **calls = strand->next;
    size_t taken = launch_capacity(calls, (size_t)(strand->end - calls));
    strand->next += taken;
    return calls_launch(calls, taken, strand->stream == home ? LAUNCH_WHOLE : LAUNCH_ONE_DIRECTION,
                        strand->stream);
}

static bool call_goes_before(const struct call *a, const struct call *b)
{
    return (compare_partners(a, b) ?: compare_numbers(a->stream.wave, b->stream.wave)
                                   ?: compare_numbers(call_strand(b), call_strand(a))) < 0;
}

/* Launches go out in the calls' order, so they pass even if all streams share a hardware queue. */
static struct strand_cursor *strand_first(struct strand_cursor strands[STRAND_COUNT])
{
    struct strand_cursor *first = NULL;
    for (struct strand_cursor *strand = strands; strand < strands + STRAND_COUNT; strand++)
        if (strand->next < strand->end && (!first || call_goes_before(*strand->next, *first->next)))
            first = strand;
    return first;
}

/* For calls that need several launches. Their sends and their receives get a side stream each. */
static int calls_launch_in_strands(struct call *const *calls, size_t count)
{
    struct call *first = calls[0];
    struct side_streams *side_streams = call_side_streams(first);
    void *home = first->spec.stream;
    struct strand_cursor strands[STRAND_COUNT];
    CLEANUP(free_pointer) struct call **sorted = calloc(count, sizeof(struct call *));
    if (!sorted)
        return API_OUT_OF_MEMORY;
    int error = 0;
    for (enum strand which = 0; which < STRAND_COUNT; which++) {
        struct strand_cursor *strand = &strands[which];
        strand->next = strand->end = which ? strands[which - 1].end : sorted;
        strand->stream = home;
        for (size_t i = 0; i < count; i++)
            if (call_strand(calls[i]) == which)
                *strand->end++ = calls[i];
        if (!error && which != STRAND_COLLECTIVES && strand->next < strand->end)
            error = side_streams_fork(side_streams, first->device, first->device,
                                      which == STRAND_SENDS ? SIDE_SENDS : SIDE_RECEIVES,
                                      &strand->stream);
    }
    for (struct strand_cursor *strand; !error && (strand = strand_first(strands));)
        error = strand_launch_next(strand, home);
    for (enum strand which = 0; !error && which < STRAND_COUNT; which++)
        if (strands[which].stream != home)
            error = side_streams_join(side_streams, first->device, strands[which].stream, home);
    /* A graph's record can follow only one operation. */
    if (!error && first->stream.capture && call_strand(first) != STRAND_COLLECTIVES)
        error = first->device->driver->stream_write32(home, &first->comm->device_comm->unused, 0);
    return error;
}

/* They are on one GPU, and in one graph or none. */
static void calls_enqueue(struct call *const *calls, size_t count)
{
    struct client_device *device = calls[0]->comm->device;
    DEVICE_GUARD(guard, device);
    int error = guard.error ? guard.error : calls_reserve_staging(calls, count);
    uint64_t stream_id = error ? 0 : call_stream_id(calls[0]);
    if (!error)
        error = calls_follow(calls, count, stream_id);
    if (!error)
        error = launch_capacity(calls, count) == count
                    ? calls_launch(calls, count, LAUNCH_WHOLE, calls[0]->spec.stream)
                    : calls_launch_in_strands(calls, count);
    if (!error)
        error = calls_precede(calls, count, stream_id);
    for (size_t i = 0; error && i < count; i++)
        call_gpu_ok(calls[i], device, error, "enqueue on the stream");
}

void p2p_enqueue(struct call **calls, size_t count)
{
    calls_number_waves(calls, count);
    if (count > 1)
        calls_sort(calls, count);
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && calls[end]->comm->device == calls[first]->comm->device &&
               call_graph(calls[end]) == call_graph(calls[first]))
            end++;
        calls_enqueue(calls + first, end - first);
    }
}

int p2p_yield(struct call *call)
{
    const struct launch_mark *waited = NULL;
    if (!op_queue_has_kernels(call->comm, call->op_queue))
        return 0;
    int error = call->op_queue->kernels.mark
                    ? mark_await(call, &waited, call->spec.stream, call_stream_id(call))
                    : 0;
    if (error || !(call->stream.capture || call->stream.follows_replays))
        return error;
    return call->device->driver->stream_write32(
        call->spec.stream, &device_queue(call->comm->device_comm, call->op_queue->number)->stale,
        1);
}

bool p2p_is_idle(struct coll_comm *comm)
{
    DEVICE_GUARD(guard, comm->device);
    list_for_each(struct launch_mark, mark, &comm->p2p->marks, node)
        if (!guard.error && mark->users && guard.driver->event_query(mark->event) == GPU_NOT_READY)
            return false;
    return true;
}

bool p2p_passed(struct coll_comm *comm, uint64_t until)
{
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        if (op_queue->kernels.serial &&
            !op_queue_kernels_passed(comm, op_queue, min_u64(op_queue->kernels.serial, until)))
            return false;
    return true;
}

void p2p_marks_clear(struct coll_comm *comm)
{
    list_for_each(struct launch_mark, mark, &comm->p2p->marks, node) {
        comm->device->driver->event_destroy(mark->event);
        free(mark);
    }
}
