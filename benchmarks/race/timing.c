#include "benchmarks/race/timing.h"

#include "benchmarks/race/data.h"
#include "benchmarks/race/product.h"
#include "cli/bench/method/measure.h"

#include <stdio.h>

#define NAP_MICROSECONDS 50

static double microseconds_since(uint64_t start)
{
    return (double)(clock_now() - start) / MICROSECOND;
}

/* The first sample only warms up, and brings the ranks into step. */
static double median_after_first(double *samples, size_t count)
{
    struct measurement measurement;
    measurement_summarize(&measurement, samples + 1, count);
    return measurement.median;
}

static void output_check(struct timing *timing)
{
    timing->wrong |= !data_is_right(&timing->call);
}

/* One plain call lets the library make its connections. The timed calls then get other data. */
static void calls_prepare(struct timing *timing)
{
    data_load(&timing->call);
    meeting_wait(&timing->rank->meeting); /* Without MPS, a waiting kernel slows the others. */
    race_call_enqueue(&timing->call);
    output_check(timing);
    data_load(&timing->call);
}

/* Whether any rank has a reason, which all then get unless they have their own. */
static bool is_refused(struct timing *timing)
{
    if (meeting_max(&timing->rank->meeting, timing->refusal[0] != 0) == 0)
        return false;
    if (!timing->refusal[0])
        snprintf(timing->refusal, sizeof timing->refusal, "failed on another rank than 0");
    return true;
}

/* --- By the host's clock --- */

static void calls_enqueue(const struct timing *timing)
{
    for (size_t i = 0; i < timing->calls; i++) {
        race_rank_spin(timing->rank, 0, 0);
        race_call_enqueue(&timing->call);
    }
}

static void copies_enqueue(const struct timing *timing)
{
    const struct race_call *call = &timing->call;
    for (size_t i = 0; i < timing->calls; i++)
        GPU_CALL(call->rank, stream_copy, call->rank->stream, call->buffers.output,
                 call->buffers.input, call->stride);
}

/* A sample is what `enqueue` enqueues, or else a launch of the graph. */
static void samples_take(struct timing *timing, void (*enqueue)(const struct timing *), void *graph)
{
    const struct race_rank *rank = timing->rank;
    double samples[MAX_SAMPLES + 1];
    for (size_t i = 0; i <= timing->samples; i++) {
        uint64_t start = clock_now();
        if (enqueue)
            enqueue(timing);
        else
            GPU_CALL(rank, graph_launch, graph, rank->stream);
        while (timing->sleeps && rank->gpu->stream_query(rank->stream) == GPU_NOT_READY)
            usleep(NAP_MICROSECONDS);
        GPU_CALL(rank, stream_synchronize, rank->stream);
        samples[i] = microseconds_since(start) / (double)timing->calls;
    }
    timing->microseconds = median_after_first(samples, timing->samples);
}

/* No rank loads or checks on a GPU where another is being timed. */
static void calls_time(struct timing *timing, void *graph)
{
    meeting_wait(&timing->rank->meeting);
    samples_take(timing, graph ? NULL : calls_enqueue, graph);
    meeting_wait(&timing->rank->meeting);
    output_check(timing);
}

void timing_stream(struct timing *timing)
{
    calls_prepare(timing);
    calls_time(timing, NULL);
}

void timing_asleep(struct timing *timing)
{
    timing->sleeps = true;
    timing_stream(timing);
}

void timing_graph(struct timing *timing)
{
    const struct race_rank *rank = timing->rank;
    void *graph;
    calls_prepare(timing);
    GPU_CALL(rank, capture_begin, rank->stream);
    calls_enqueue(timing);
    GPU_CALL(rank, capture_end, rank->stream, &graph);
    calls_time(timing, graph);
    GPU_CALL(rank, graph_destroy, graph);
}

static void buffer_register(struct timing *timing, void **buffer)
{
    const struct race_rank *rank = timing->rank;
    void *handle;
    if (*buffer)
        return;
    ncclResult_t result = nccl.MemAlloc(buffer, rank->capacity);
    if (!result) {
        NCCL_CALL(CommRegister, rank->comm, *buffer, rank->capacity, &handle);
        return;
    }
    *buffer = NULL;
    snprintf(timing->refusal, sizeof timing->refusal, "failed ncclMemAlloc: %s: %s",
             nccl.GetErrorString(result), nccl.GetLastError(NULL));
}

void timing_registered(struct timing *timing)
{
    struct buffers *registered = &timing->rank->registered;
    buffer_register(timing, &registered->input);
    buffer_register(timing, &registered->output);
    if (is_refused(timing))
        return;
    timing->call.buffers = *registered;
    timing_graph(timing);
}

void timing_copy(struct timing *timing)
{
    if (timing->rank->index == 0)
        samples_take(timing, copies_enqueue, NULL);
}

void timing_communicator(struct timing *timing)
{
    struct race_rank *rank = timing->rank;
    calls_prepare(timing);
    meeting_wait(&rank->meeting);
    double free_before = (double)race_rank_free_memory(rank);
    meeting_wait(&rank->meeting);

    uint64_t start = clock_now();
    timing->call.comm = race_rank_join(rank);
    race_call_enqueue(&timing->call);
    GPU_CALL(rank, stream_synchronize, rank->stream);
    timing->microseconds = microseconds_since(start);

    meeting_wait(&rank->meeting);
    double taken = (free_before - (double)race_rank_free_memory(rank)) / MIB;
    timing->extra = rank->has_own_gpu ? taken : taken / rank->count;
    meeting_wait(&rank->meeting);
    output_check(timing);
    NCCL_CALL(CommDestroy, timing->call.comm);
}

/* --- By the GPU's clock --- */

static double microseconds_between(const struct spin_stamps *stamps)
{
    return (double)(stamps[1].start - stamps[0].end) / MICROSECOND;
}

/* The host runs ahead, so its time for a call counts only if that exceeds the pause. */
void timing_gap(struct timing *timing)
{
    struct race_rank *rank = timing->rank;
    struct spin_stamps stamps[MAX_SAMPLES + 2];
    double samples[MAX_SAMPLES + 1];
    size_t last = timing->samples + 1;
    calls_prepare(timing);
    meeting_wait(&rank->meeting);
    for (size_t i = 0; i < last; i++) {
        race_rank_spin(rank, timing->pause, i);
        race_call_enqueue(&timing->call);
    }
    race_rank_spin(rank, 1, last);
    race_rank_read(rank, stamps, rank->stamps, (last + 1) * sizeof *stamps);
    meeting_wait(&rank->meeting);
    output_check(timing);
    for (size_t i = 0; i < last; i++)
        samples[i] = microseconds_between(&stamps[i]);
    timing->microseconds = median_after_first(samples, timing->samples);
}

/* --- Beside a matrix product --- */

static double products_time(const struct product *product)
{
    uint64_t start = clock_now();
    product_run(product);
    return microseconds_since(start);
}

static double products_time_alone(const struct timing *timing, const struct product *product)
{
    double samples[MAX_SAMPLES + 1];
    for (size_t i = 0; i <= timing->samples; i++)
        samples[i] = products_time(product);
    return median_after_first(samples, timing->samples);
}

/* The mean for as long as the calls last. A run that outlasts them counts only if it is the first.
 */
static double products_time_beside(const struct race_rank *rank, const struct product *product)
{
    double sum = products_time(product), runs = 1;
    for (;;) {
        double time = products_time(product);
        if (rank->gpu->stream_query(rank->stream) != GPU_NOT_READY)
            return sum / runs;
        sum += time;
        runs++;
    }
}

/* One rank of each GPU multiplies. */
void timing_product(struct timing *timing)
{
    static struct product *product;
    struct race_rank *rank = timing->rank;
    if (!product && (rank->has_own_gpu || rank->index == 0))
        product = product_open(rank, timing->refusal, sizeof timing->refusal);
    if (is_refused(timing))
        return;
    calls_prepare(timing);
    meeting_wait(&rank->meeting);
    double alone = product ? products_time_alone(timing, product) : 0;
    meeting_wait(&rank->meeting);

    race_rank_spin(rank, 1, 0);
    for (size_t i = 0; i < timing->calls; i++)
        race_call_enqueue(&timing->call);
    race_rank_spin(rank, 1, 1);
    if (product)
        timing->extra = products_time_beside(rank, product) / alone;
    struct spin_stamps stamps[2];
    race_rank_read(rank, stamps, rank->stamps, sizeof stamps);
    timing->microseconds = microseconds_between(stamps) / (double)timing->calls;
    meeting_wait(&rank->meeting);
    output_check(timing);
}
