#include "cli/bench/method/measure.h"

#include "base/program.h"

/* A batch lasts this long, so that reading the clock or waiting for a stream adds under 1%. */
#define HOST_BATCH_TIME (10 * MICROSECOND)
#define STREAM_BATCH_TIME (20 * MILLISECOND)
#define FEWEST_SAMPLES 5
#define MOST_SAMPLES 100000

/* Runs calls as one sample, and gives their time without the refresh. */
static bool sample_take(const struct workload *workload, const struct method *method,
                        uint64_t calls, uint64_t *elapsed)
{
    if (method->fresh &&
        !(workload->refresh(workload->context) && workload->barrier(workload->context)))
        return false;
    uint64_t start = clock_now();
    bool ran = workload->run(workload->context, calls);
    *elapsed = clock_now() - start;
    return ran;
}

static bool calls_run(const struct workload *workload, const struct method *method, uint64_t calls)
{
    uint64_t batch = method->fresh ? 1 : calls, ignored;
    for (uint64_t done = 0; done < calls; done += batch)
        if (!sample_take(workload, method, batch, &ignored))
            return false;
    return true;
}

/* The wall time of a call, the same on all ranks: the best of ever longer runs. */
static bool call_estimate(const struct workload *workload, const struct method *method,
                          uint64_t *nanoseconds)
{
    *nanoseconds = UINT64_MAX;
    for (uint64_t calls = 1;; calls *= 2) {
        uint64_t start = clock_now();
        if (!calls_run(workload, method, calls))
            return false;
        double elapsed = (double)(clock_now() - start);
        if (!workload->combine(workload->context, &elapsed, 1, COLL_MAX))
            return false;
        *nanoseconds = max_u64(1, min_u64(*nanoseconds, (uint64_t)elapsed / calls));
        if (*nanoseconds * calls >= method->duration / 16 && calls > 1)
            return true;
    }
}

static void batches_choose(const struct method *method, uint64_t call_time,
                           struct measurement *measurement)
{
    uint64_t batch_time = method->on_stream ? STREAM_BATCH_TIME : HOST_BATCH_TIME;
    batch_time = min_u64(batch_time, method->duration / FEWEST_SAMPLES);
    uint64_t batch = method->fresh ? 1 : max_u64(1, batch_time / call_time);
    uint64_t samples = max_u64(FEWEST_SAMPLES, method->duration / call_time / batch);
    if (method->iterations) {
        measurement->samples = divide_up(method->iterations, batch);
        measurement->batch = divide_up(method->iterations, measurement->samples);
    } else {
        measurement->samples = min_u64(samples, MOST_SAMPLES);
        measurement->batch = batch;
    }
}

static int double_compare(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

void measurement_summarize(struct measurement *measurement, double *samples, size_t count)
{
    qsort(samples, count, sizeof *samples, double_compare);
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += samples[i];
    measurement->median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    measurement->p99 = samples[divide_up(count * 99, 100) - 1];
    measurement->mean = sum / (double)count;
}

static bool samples_take(const struct workload *workload, const struct method *method,
                         struct measurement *measurement)
{
    CLEANUP(free_pointer) double *samples = calloc(measurement->samples, sizeof *samples);
    if (!samples)
        return program_fail("out of memory");
    if (!workload->barrier(workload->context))
        return false;
    for (uint64_t i = 0, elapsed; i < measurement->samples; i++) {
        if (!sample_take(workload, method, measurement->batch, &elapsed))
            return false;
        samples[i] = (double)elapsed / (double)(measurement->batch * MICROSECOND);
    }
    /* No rank starts sorting or checking on a core that another still needs. */
    if (!workload->barrier(workload->context))
        return false;
    measurement_summarize(measurement, samples, measurement->samples);
    return true;
}

static bool call_verify(const struct workload *workload, uint64_t seed, uint64_t *wrong)
{
    return workload->load(workload->context, seed) && workload->run(workload->context, 1) &&
           workload->check(workload->context, wrong);
}

static bool ranks_combine(const struct workload *workload, struct measurement *measurement)
{
    double times[] = {measurement->median, measurement->p99, measurement->mean};
    double wrong = (double)measurement->wrong;
    if (!workload->combine(workload->context, times, ARRAY_SIZE(times), COLL_MAX) ||
        !workload->combine(workload->context, &wrong, 1, COLL_SUM))
        return false;
    measurement->median = times[0];
    measurement->p99 = times[1];
    measurement->mean = times[2];
    /* The library under test did that sum, so it may only add to what this rank saw. */
    measurement->wrong = max_u64(measurement->wrong, (uint64_t)wrong);
    return true;
}

bool measure(const struct workload *workload, const struct method *method,
             struct measurement *measurement)
{
    *measurement = (struct measurement){0};
    uint64_t call_time, *wrong = &measurement->wrong;
    if (!call_verify(workload, hash_mix(method->seed, 0), wrong) ||
        !calls_run(workload, method, method->warmup) ||
        !call_estimate(workload, method, &call_time))
        return false;
    batches_choose(method, call_time, measurement);

    /* New data, so that only the timed calls can have left the right result. */
    if (!workload->load(workload->context, hash_mix(method->seed, 1)) ||
        !samples_take(workload, method, measurement))
        return false;
    bool checked = method->spoils_input ? call_verify(workload, hash_mix(method->seed, 2), wrong)
                                        : workload->check(workload->context, wrong);
    return checked && ranks_combine(workload, measurement);
}
