/*
 * A GPU as a device. Work goes to one of three streams, so that copies in each direction overlap
 * with kernels. After each batch a stream writes its count to pinned memory, which the engine polls
 * without calling the driver. Nothing here waits for a rank, so the streams always drain.
 */
#include "daemon/device/gpu.h"

#include "daemon/core/worker.h"
#include "daemon/device/gpu_queue.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "gpu/program.h"
#include "proto/limits.h"

#include <sys/mman.h>

#define MAX_GPUS 64
/* Of each user, read and written: a millisecond or less on the GPU's memory, and on its bus. */
#define KERNEL_WINDOW_BYTES (1024 * MIB)
#define COPY_WINDOW_BYTES (64 * MIB)
#define COUNTS_BYTES (64 * KIB)
#define HEALTH_INTERVAL (10 * MILLISECOND)

enum { QUEUE_KERNELS, QUEUE_TO_HOST, QUEUE_FROM_HOST, QUEUE_COUNT };

struct done_count {
    _Alignas(128) _Atomic uint32_t value;
};

struct peer_access {
    _Atomic enum { PEER_UNTRIED, PEER_ASKED, PEER_TRIED } state;
    struct gpu *ends[2];
    struct message message;
};

struct gpu {
    struct device device;
    const struct gpu_driver *driver;
    int ordinal;
    struct gpu_info info;
    struct gpu_program *program;
    struct done_count *counts, *mapped_counts; /* [QUEUE_COUNT] */
    struct gpu_queue queues[QUEUE_COUNT];
    uint32_t pending;
    uint64_t checked;
    struct peer_access peers[MAX_GPUS];
    uint64_t unmapped; /* when it last lost a region */
    _Atomic bool open;
    _Atomic int error; /* sticky: only a new process recovers */
};

static struct gpu *gpus[MAX_GPUS];
static _Atomic int gpu_count;

static struct {
    struct mailbox *_Atomic mailbox; /* until the message has gone */
    void (*run)(struct message *);
    struct message message;
} report;

static struct gpu *gpu_of(const struct device *device)
{
    return CONTAINER_OF(device, struct gpu, device);
}

struct device *gpus_find(int number)
{
    return number < gpu_count ? &gpus[number]->device : NULL;
}

uint64_t gpus_of_vendor(enum gpu_vendor vendor)
{
    uint64_t bits = 0;
    for (int number = 0; number < gpu_count; number++)
        bits |= (uint64_t)(gpus[number]->driver->vendor == vendor) << number;
    return bits;
}

const struct gpu_info *gpu_device_info(const struct device *device)
{
    return &gpu_of(device)->info;
}

enum gpu_vendor gpu_device_vendor(const struct device *device)
{
    return gpu_of(device)->driver->vendor;
}

const char *gpu_device_vendor_name(const struct device *device)
{
    return gpu_of(device)->driver->name;
}

bool gpu_device_is_open(const struct device *device)
{
    return gpu_of(device)->open;
}

bool gpu_device_failed(const struct device *device)
{
    return gpu_of(device)->error;
}

struct gpu_pointer gpu_device_describe_pointer(const struct device *device, const void *address)
{
    struct gpu_pointer pointer;
    gpu_of(device)->driver->pointer_describe(address, &pointer);
    return pointer;
}

void gpus_report_failure(struct mailbox *mailbox, void (*run)(struct message *))
{
    report.run = run;
    report.mailbox = mailbox;
}

/* An error from one of its streams is a failure of the whole GPU. */
static void gpu_note_result(struct gpu *gpu, int error)
{
    if (!error || error == GPU_NOT_READY)
        return;
    gpu->error = error;
    struct mailbox *mailbox = atomic_exchange(&report.mailbox, NULL);
    if (mailbox)
        mailbox_post(mailbox, &report.message, report.run);
}

/* After a driver call has failed, finds out whether the whole GPU has. */
static void gpu_check_health(struct gpu *gpu)
{
    struct gpu_scope scope;
    int error = gpu->driver->enter(gpu->ordinal, &scope);
    if (!error) {
        error = gpu->driver->stream_query(gpu->queues[QUEUE_KERNELS].stream);
        gpu->driver->leave(&scope);
    }
    gpu_note_result(gpu, error);
}

static coll_status gpu_failure(const struct gpu *gpu, int error, struct error *err)
{
    char uuid[GPU_UUID_TEXT_SIZE];
    return error_set(err, COLL_ERR_DEVICE, "%s failed in colld with %s",
                     gpu_uuid_format(uuid, gpu->info.uuid), gpu->driver->error_name(error));
}

static bool in_scratch(const struct scratch *scratch, const void *address)
{
    return scratch && (uintptr_t)address - (uintptr_t)scratch->base < scratch->bytes;
}

static void *for_kernel(const struct gpu *gpu, const struct scratch *scratch, const void *address)
{
    if (!in_scratch(scratch, address))
        return (void *)address;
    return scratch->pins[gpu->driver->vendor].mapped + ((const char *)address - scratch->base);
}

static int gpu_launch(struct gpu *gpu, const struct work *work, const struct scratch *scratch)
{
    const void *inputs[KERNEL_MAX_OPERANDS];
    void *outputs[KERNEL_MAX_OPERANDS];
    struct reduce_job job = work->job;
    if (work->step->kind == STEP_COPY)
        job = (struct reduce_job){.input_count = 1,
                                  .output_count = job.output_count,
                                  .count = work->bytes,
                                  .dtype = COLL_UINT8,
                                  .op = COLL_BOR};
    for (uint32_t i = 0; i < job.input_count; i++)
        inputs[i] = for_kernel(gpu, scratch, work->job.inputs[i]);
    for (uint32_t i = 0; i < job.output_count; i++)
        outputs[i] = for_kernel(gpu, scratch, work->job.outputs[i]);
    job.inputs = inputs;
    job.outputs = outputs;
    return gpu_program_reduce(gpu->program, &job, gpu->queues[QUEUE_KERNELS].stream);
}

static int gpu_enqueue(struct gpu *gpu, struct gpu_queue *queue, const struct work *work,
                       struct scratch *scratch)
{
    struct gpu_scope scope;
    int error = gpu->driver->enter(gpu->ordinal, &scope);
    if (error)
        return error;
    if (scratch)
        error = scratch_pin(scratch, gpu->driver, &gpu->device, gpu->ordinal);
    bool uploads = queue == &gpu->queues[QUEUE_FROM_HOST];
    bool may_cross = gpu_count > 1 && gpu->driver->virtual_copy;
    if (!error && work->step->kind == STEP_COPY && work->job.output_count == 1)
        error = (uploads     ? gpu->driver->stream_upload
                 : may_cross ? gpu->driver->virtual_copy
                             : gpu->driver->stream_copy)(queue->stream, work->job.outputs[0],
                                                         work->job.inputs[0], work->bytes);
    else if (!error)
        error = gpu_launch(gpu, work, scratch);
    gpu->driver->leave(&scope);
    return error;
}

static uint64_t work_traffic(const struct work *work)
{
    const struct reduce_job *job = &work->job;
    uint64_t bytes =
        work->step->kind == STEP_COPY ? work->bytes : job->count * dtype_size(job->dtype);
    return bytes * (job->input_count + job->output_count);
}

static void queue_add(struct gpu *gpu, struct gpu_queue *queue, struct pending_work entry)
{
    queue->entries[queue->started++ % QUEUE_DEPTH] = entry;
    ++*entry.pending;
    gpu->pending++;
}

static enum device_start gpu_start(struct device *device, const struct work *work,
                                   struct device_user *user, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    struct gpu_queue *queue = &gpu->queues[QUEUE_KERNELS];
    if (work->step->kind == STEP_COPY && in_scratch(user->scratch, work->job.outputs[0]))
        queue = &gpu->queues[QUEUE_TO_HOST];
    else if (work->step->kind == STEP_COPY && in_scratch(user->scratch, work->job.inputs[0]))
        queue = &gpu->queues[QUEUE_FROM_HOST];
    bool copies = queue != &gpu->queues[QUEUE_KERNELS];
    if (!gpu_queue_admits(queue, user->account, copies ? COPY_WINDOW_BYTES : KERNEL_WINDOW_BYTES))
        return DEVICE_FULL;
    int error = gpu->error ? gpu->error : gpu_enqueue(gpu, queue, work, user->scratch);
    if (error) {
        gpu_check_health(gpu);
        gpu_failure(gpu, error, err);
        return DEVICE_FAILED;
    }
    queue_add(gpu, queue, (struct pending_work){user, work->pending, work_traffic(work)});
    return DEVICE_PENDING;
}

bool gpu_device_poison(struct device *device, char *start, size_t bytes, struct device_user *user,
                       uint32_t *pending) // NOLINT(readability-non-const-parameter)
{
    struct gpu *gpu = gpu_of(device);
    struct gpu_queue *queue = &gpu->queues[QUEUE_KERNELS];
    struct gpu_scope scope;
    if (gpu->error || gpu_queue_is_full(queue) || gpu->driver->enter(gpu->ordinal, &scope))
        return false;
    int error = gpu->driver->memory_fill(start, UINT8_MAX, bytes, queue->stream);
    gpu->driver->leave(&scope);
    if (!error)
        queue_add(gpu, queue, (struct pending_work){user, pending, bytes});
    return !error;
}

/* In both directions, since the driver may give a copy to either GPU. */
static void peer_access_enable(struct message *message)
{
    struct peer_access *access = CONTAINER_OF(message, struct peer_access, message);
    for (int end = 0; end < 2; end++) {
        const struct gpu *gpu = access->ends[end];
        struct gpu_scope scope;
        if (!gpu->driver->enter(gpu->ordinal, &scope)) {
            gpu->driver->device_enable_peer(access->ends[!end]->ordinal);
            gpu->driver->leave(&scope);
        }
    }
    access->state = PEER_TRIED;
}

/* The caller's regions are unmapped by later messages, so both GPUs stay open for this one. */
bool gpu_device_connect(struct device *device, struct device *peer)
{
    struct peer_access *access = &gpu_of(device)->peers[peer->number];
    if (access->state == PEER_UNTRIED) {
        *access = (struct peer_access){PEER_ASKED, .ends = {gpu_of(device), gpu_of(peer)}};
        worker_post(&access->message, peer_access_enable);
    }
    return access->state == PEER_TRIED;
}

/* Has the stream report the work started since the last call, or else checks its health. */
static void queue_mark(struct gpu *gpu, int index)
{
    struct gpu_queue *queue = &gpu->queues[index];
    struct gpu_scope scope;
    int error = gpu->driver->enter(gpu->ordinal, &scope);
    if (!error) {
        error = queue->marked == queue->started
                    ? gpu->driver->stream_query(queue->stream)
                    : gpu->driver->stream_write32(queue->stream, &gpu->mapped_counts[index].value,
                                                  queue->started);
        gpu->driver->leave(&scope);
    }
    queue->marked = queue->started;
    gpu_note_result(gpu, error);
}

static bool gpu_poll(struct gpu *gpu)
{
    uint64_t now = clock_now();
    uint32_t before = gpu->pending;
    for (int index = 0; index < QUEUE_COUNT; index++) {
        struct gpu_queue *queue = &gpu->queues[index];
        if (queue->marked != queue->started ||
            (queue->reported != queue->started && now - gpu->checked > HEALTH_INTERVAL)) {
            queue_mark(gpu, index);
            gpu->checked = now;
        }
        struct error err;
        bool failed = gpu->error && gpu_failure(gpu, gpu->error, &err);
        uint32_t finished = failed ? queue->started : gpu->counts[index].value;
        while (queue->reported != finished) {
            struct pending_work entry = queue->entries[queue->reported++ % QUEUE_DEPTH];
            --*entry.pending;
            gpu->pending--;
            if (failed && entry.user->scratch)
                entry.user->scratch->spoiled = true;
            entry.user->finished(entry.user, failed ? &err : NULL);
        }
    }
    return gpu->pending != before;
}

bool gpus_poll(void)
{
    bool moved = false;
    for (int number = 0; number < gpu_count; number++)
        moved |= gpus[number]->pending && gpu_poll(gpus[number]);
    return moved;
}

bool gpus_busy(void)
{
    for (int number = 0; number < gpu_count; number++)
        if (gpus[number]->pending)
            return true;
    return false;
}

static void gpu_unmap(struct device *device, struct region *region)
{
    struct gpu *gpu = gpu_of(device);
    struct gpu_scope scope;
    if (!gpu->driver->enter(gpu->ordinal, &scope)) {
        if (region->is_virtual)
            gpu->driver->virtual_unmap(region->base, region->bytes);
        else
            (region->is_own ? gpu->driver->memory_free : gpu->driver->ipc_close)(region->base);
        gpu->driver->leave(&scope);
    }
    gpu->unmapped = clock_now();
    device->regions--;
}

static const struct device_ops gpu_ops = {gpu_start, gpu_unmap};

static void gpu_close(struct gpu *gpu)
{
    struct gpu_scope scope;
    if (!gpu->driver->enter(gpu->ordinal, &scope)) {
        for (int index = 0; index < QUEUE_COUNT; index++)
            gpu->driver->stream_destroy(gpu->queues[index].stream);
        if (gpu->mapped_counts)
            gpu->driver->host_unregister(gpu->counts);
        gpu_program_free(gpu->program);
        gpu->driver->leave(&scope);
    }
    gpu->driver->device_close(gpu->ordinal);
    free(gpu->counts);
    gpu->counts = gpu->mapped_counts = NULL;
    gpu->program = NULL;
    for (int index = 0; index < QUEUE_COUNT; index++)
        gpu->queues[index].stream = NULL;
    for (int number = 0; number < gpu_count; number++)
        gpu->peers[number].state = gpus[number]->peers[gpu->device.number].state = PEER_UNTRIED;
    gpu->open = false;
}

/* Work holds its regions, so a GPU without any is not in use by the engine either. */
bool gpus_close_idle(uint64_t nanoseconds)
{
    bool any_open = false;
    for (int number = 0; number < gpu_count; number++) {
        struct gpu *gpu = gpus[number];
        if (gpu->open && !gpu->error && !gpu->device.regions && !gpu->device.pins &&
            clock_now() - gpu->unmapped >= nanoseconds)
            gpu_close(gpu);
        any_open |= gpu->open;
    }
    return any_open;
}

/* The GPU is current. */
static coll_status gpu_set_up(struct gpu *gpu, struct error *err)
{
    if (gpu_program_load(gpu->driver, gpu->ordinal, &gpu->program, err))
        return err->status;
    gpu->counts = aligned_alloc(COUNTS_BYTES, COUNTS_BYTES);
    if (!gpu->counts)
        return error_set(err, COLL_ERR_NO_MEMORY, "colld is out of memory");
    memset(gpu->counts, 0, COUNTS_BYTES);
    for (int index = 0; index < QUEUE_COUNT; index++) {
        struct gpu_queue *queue = &gpu->queues[index];
        gpu->counts[index].value = queue->started = queue->marked = queue->reported = COUNTER_START;
    }
    void *mapped = NULL;
    int error = gpu->driver->host_register(gpu->counts, COUNTS_BYTES, &mapped);
    gpu->mapped_counts = error ? NULL : mapped;
    for (int index = 0; !error && index < QUEUE_COUNT; index++)
        error = gpu->driver->stream_create(&gpu->queues[index].stream);
    return error ? gpu_error(err, gpu->driver, error, "set up the GPU in colld") : COLL_OK;
}

static coll_status gpu_identify(struct gpu *gpu, const uint8_t uuid[GPU_UUID_BYTES],
                                struct error *err)
{
    int count = 0;
    gpu->driver->device_count(&count);
    for (gpu->ordinal = 0; gpu->ordinal < count; gpu->ordinal++)
        if (!gpu->driver->device_describe(gpu->ordinal, &gpu->info) &&
            !memcmp(gpu->info.uuid, uuid, GPU_UUID_BYTES))
            return COLL_OK;
    char text[GPU_UUID_TEXT_SIZE];
    return error_set(err, COLL_ERR_DEVICE, "colld does not see %s", gpu_uuid_format(text, uuid));
}

static coll_status gpu_open(struct gpu *gpu, struct error *err)
{
    struct gpu_scope scope;
    int error = gpu->driver->enter(gpu->ordinal, &scope);
    if (error)
        return gpu_error(err, gpu->driver, error, "open the GPU in colld");
    coll_status status = gpu_set_up(gpu, err);
    gpu->driver->leave(&scope);
    gpu->unmapped = clock_now();
    if (status)
        gpu_close(gpu);
    else
        gpu->open = true;
    return status;
}

/* Returns it open. */
static struct gpu *gpu_get(enum gpu_vendor vendor, const uint8_t uuid[GPU_UUID_BYTES],
                           struct error *err)
{
    for (int number = 0; number < gpu_count; number++)
        if (gpus[number]->driver->vendor == vendor &&
            !memcmp(gpus[number]->info.uuid, uuid, GPU_UUID_BYTES))
            return gpus[number]->open || !gpu_open(gpus[number], err) ? gpus[number] : NULL;
    CLEANUP(free_pointer) struct gpu *gpu = gpu_count < MAX_GPUS ? calloc(1, sizeof *gpu) : NULL;
    if (!gpu) {
        error_format(err, COLL_ERR_LIMIT, "colld cannot open another GPU");
        return NULL;
    }
    gpu->device = (struct device){.ops = &gpu_ops, .number = (int16_t)gpu_count};
    gpu->driver = gpu_driver_load(vendor, err);
    if (!gpu->driver || gpu_identify(gpu, uuid, err) || gpu_open(gpu, err))
        return NULL;
    gpus[gpu_count] = gpu;
    gpu = NULL;
    return gpus[gpu_count++];
}

coll_status gpus_import(struct region *region, enum gpu_vendor vendor,
                        const uint8_t uuid[GPU_UUID_BYTES], const uint8_t handle[GPU_HANDLE_BYTES],
                        struct error *err)
{
    CLEANUP(close_fd) int fd = region->fd;
    region->fd = -1;
    charge_refund(&region->for_fd);
    if (region->is_virtual && (fd < 0 || vendor != GPU_CUDA))
        return error_set(err, COLL_ERR_INVALID, "virtual memory needs a descriptor from CUDA");
    struct gpu *gpu = gpu_get(vendor, uuid, err);
    if (!gpu)
        return err->status;
    if (gpu->error)
        return gpu_failure(gpu, gpu->error, err);
    struct gpu_scope scope;
    void *base = NULL;
    int error = gpu->driver->enter(gpu->ordinal, &scope);
    if (!error) {
        error = region->is_virtual ? gpu->driver->virtual_import(fd, region->bytes, true, &base)
                                   : gpu->driver->ipc_open(handle, &base, &region->bytes);
        gpu->driver->leave(&scope);
    }
    if (error) {
        gpu_check_health(gpu);
        return gpu_error(err, gpu->driver, error, "import GPU memory into colld");
    }
    region->device = &gpu->device;
    region->base = base;
    gpu->device.regions++;
    return COLL_OK;
}

static bool gpu_flush(void *context)
{
    const struct gpu *gpu = context;
    struct gpu_scope scope;
    if (gpu->driver->enter(gpu->ordinal, &scope))
        return false;
    int error = gpu->driver->flush_nic_writes();
    gpu->driver->leave(&scope);
    return !error;
}

/* The GPU is current, as a provider needs it to get a dmabuf. */
static coll_status gpu_make_pool(struct gpu *gpu, struct gpu_pool *pool, struct error *err)
{
    const struct gpu_driver *driver = gpu->driver;
    struct region *region = pool->region;
    void *base = NULL, *stream = NULL;
    bool needs_flush = false;
    int error = driver->memory_alloc_coherent(region->bytes, &base);
    if (error)
        return gpu_error(err, driver, error, "allocate GPU memory in colld");
    region->device = &gpu->device;
    region->base = base;
    region->is_own = true;
    gpu->device.regions++;
    if ((error = driver->memory_fill(base, 0, region->bytes, stream)) ||
        (error = driver->stream_synchronize(stream)) ||
        (error = driver->memory_open_to_nics(gpu->ordinal, base, &needs_flush)) ||
        (error = driver->ipc_export(base, pool->handle)))
        return gpu_error(err, driver, error, "open GPU memory to the network");
    struct net_buffer buffer = {
        base, region->bytes, NET_MEMORY_CUDA, gpu->ordinal, needs_flush ? gpu_flush : NULL, gpu};
    return net_pool_create(pool->net, &buffer, &pool->registered, err);
}

coll_status gpus_make_pool(struct gpu_pool *pool, struct error *err)
{
    if (pool->vendor != GPU_CUDA)
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "colld cannot flush a NIC's writes on AMD GPUs");
    struct gpu *gpu = gpu_get(pool->vendor, pool->uuid, err);
    if (!gpu)
        return err->status;
    struct gpu_scope scope;
    int error = gpu->error ? gpu->error : gpu->driver->enter(gpu->ordinal, &scope);
    if (error)
        return gpu_error(err, gpu->driver, error, "use the GPU in colld");
    coll_status status = gpu_make_pool(gpu, pool, err);
    gpu->driver->leave(&scope);
    return status;
}
