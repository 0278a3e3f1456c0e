#include "cli/bench/peak_bandwidth.h"

#include "cli/bench/buffer.h"

#define COPY_BYTES (256 * MIB) /* several times any GPU's cache */
#define BATCH_TIME (20 * MILLISECOND)
#define SAMPLES 5

static bool copies_time(const struct bench_buffer *buffer, uint64_t copies,
                        double *nanoseconds_each)
{
    const struct rank *rank = buffer->rank;
    uint64_t start = clock_now();
    int error = 0;
    for (uint64_t i = 0; i < copies && !error; i++)
        error = rank->gpu->stream_copy(rank->stream, buffer->data + COPY_BYTES, buffer->data,
                                       COPY_BYTES);
    bool copied = rank_check_gpu(rank, error, "copy") && rank_synchronize(rank);
    *nanoseconds_each = (double)(clock_now() - start) / (double)copies;
    return copied;
}

static bool copy_rate_measure(const struct rank *rank, double *rate)
{
    CLEANUP(bench_buffer_release) struct bench_buffer buffer = {0};
    double estimate, samples[SAMPLES];
    if (!bench_buffer_alloc(&buffer, rank, MEMORY_GPU, 2 * COPY_BYTES) ||
        !copies_time(&buffer, 1, &estimate))
        return false;
    for (size_t i = 0; i < SAMPLES; i++) {
        if (!copies_time(&buffer, 1 + (uint64_t)(BATCH_TIME / estimate), &samples[i]))
            return false;
        estimate = samples[i];
    }
    struct measurement nanoseconds;
    measurement_summarize(&nanoseconds, samples, SAMPLES);
    *rate = 2 * COPY_BYTES / nanoseconds.median;
    return true;
}

bool peak_bandwidth_measure(struct peak_bandwidth *peak, const struct rank *rank)
{
    uint64_t hash = 0;
    for (size_t i = 0; rank->gpu && i < GPU_UUID_BYTES; i++)
        hash = hash_mix(hash, rank->gpu_info.uuid[i]);
    double id = (double)(hash >> 16), extremes[] = {id, -id};
    if (!rank_combine(rank, extremes, ARRAY_SIZE(extremes), COLL_MAX))
        return false;
    *peak = (struct peak_bandwidth){.one_gpu = rank->gpu && rank->count > 1 &&
                                               extremes[0] == -extremes[1]};
    if (rank->index == 0 && rank->gpu && !copy_rate_measure(rank, &peak->copy_rate))
        return false;
    return rank_barrier(rank);
}
