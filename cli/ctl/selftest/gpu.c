#include "cli/ctl/selftest/gpu.h"

#include "cli/ctl/selftest/arithmetic.h"
#include "cli/ctl/selftest/direct.h"
#include "gpu/api.h"
#include "gpu/program.h"
#include "proto/frame.h"
#include "proto/limits.h"

#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#define WORDS 4099
#define BYTES (WORDS * sizeof(uint32_t))
#define PAGE_BYTES (64 * KIB)

/* In shared host memory, as a communicator's shm segment is. */
struct shared_page {
    _Atomic uint64_t go;
    _Atomic uint32_t reached, done;
    uint32_t words[WORDS];
};

struct tested_gpu {
    const struct gpu_driver *driver;
    int device;
    struct gpu_program *program;
    void *stream;
    char *memory; /* SELFTEST_ARENA_BYTES on the GPU */
    struct shared_page *page, *mapped;
    int importer; /* a socket to the process that imports */
};

#define TRY(call, action)                                                                          \
    do {                                                                                           \
        int error = (call);                                                                        \
        if (error)                                                                                 \
            return gpu_error(err, gpu->driver, error, action);                                     \
    } while (0)

static coll_status check_open(struct tested_gpu *gpu, struct error *err)
{
    static struct gpu_scope never_left;
    TRY(gpu->driver->enter(gpu->device, &never_left), "open the GPU");
    if (gpu_program_load(gpu->driver, gpu->device, &gpu->program, err))
        return err->status;
    TRY(gpu->driver->stream_create(&gpu->stream), "create a stream");
    TRY(gpu->driver->memory_alloc(SELFTEST_ARENA_BYTES, (void **)&gpu->memory), "allocate");
    gpu->page = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (gpu->page == MAP_FAILED)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    TRY(gpu->driver->host_register(gpu->page, PAGE_BYTES, (void **)&gpu->mapped),
        "pin host memory");
    return COLL_OK;
}

static coll_status check_pointers(struct tested_gpu *gpu, struct error *err)
{
    struct gpu_pointer found;
    gpu->driver->pointer_describe(gpu->memory + 1000, &found);
    if (found.memory != GPU_MEMORY_DEVICE || found.device != gpu->device ||
        found.base != gpu->memory || found.bytes < SELFTEST_ARENA_BYTES || !found.exportable)
        return error_set(err, COLL_ERR_DEVICE, "the driver misdescribes an allocation");
    gpu->driver->pointer_describe(&found, &found);
    if (found.memory != GPU_MEMORY_UNKNOWN)
        return error_set(err, COLL_ERR_DEVICE, "the driver takes the stack for its own memory");
    return COLL_OK;
}

static coll_status job_run(void *context, const struct reduce_job *job, char *arena, size_t bytes,
                           struct error *err)
{
    struct tested_gpu *gpu = context;
    const void *inputs[KERNEL_MAX_OPERANDS];
    void *outputs[KERNEL_MAX_OPERANDS];
    for (uint32_t i = 0; i < job->input_count; i++)
        inputs[i] = gpu->memory + ((const char *)job->inputs[i] - arena);
    for (uint32_t i = 0; i < job->output_count; i++)
        outputs[i] = gpu->memory + ((char *)job->outputs[i] - arena);
    struct reduce_job moved = *job;
    moved.inputs = inputs;
    moved.outputs = outputs;
    TRY(gpu->driver->stream_copy(gpu->stream, gpu->memory, arena, bytes), "copy to the GPU");
    TRY(gpu_program_reduce(gpu->program, &moved, gpu->stream), "launch a kernel");
    TRY(gpu->driver->stream_copy(gpu->stream, arena, gpu->memory, bytes), "copy from the GPU");
    TRY(gpu->driver->stream_synchronize(gpu->stream), "run a kernel");
    return COLL_OK;
}

static coll_status check_arithmetic(struct tested_gpu *gpu, struct error *err)
{
    return selftest_arithmetic(job_run, gpu, err);
}

static int double_enqueue(struct tested_gpu *gpu, void *to, const void *from)
{
    struct reduce_job job = {.inputs = (const void *[]){from, from},
                             .outputs = &to,
                             .input_count = 2,
                             .output_count = 1,
                             .count = WORDS,
                             .dtype = COLL_UINT32,
                             .op = COLL_SUM};
    return gpu_program_reduce(gpu->program, &job, gpu->stream);
}

static void words_fill(struct shared_page *page, uint64_t seed)
{
    for (size_t i = 0; i < WORDS; i++)
        page->words[i] = (uint32_t)hash_mix(seed << 32, i);
}

static coll_status words_expect(const struct shared_page *page, uint64_t seed, uint32_t factor,
                                struct error *err)
{
    for (size_t i = 0; i < WORDS; i++)
        if (page->words[i] != factor * (uint32_t)hash_mix(seed << 32, i))
            return error_set(err, COLL_ERR_DEVICE, "word %zu of the result is stale or wrong", i);
    return COLL_OK;
}

/* Like a collective on a stream: arrive, wait for the host, run kernels, and signal the end. */
static coll_status handshake_enqueue(struct tested_gpu *gpu, struct error *err)
{
    struct shared_page *mapped = gpu->mapped;
    TRY(gpu->driver->stream_write32(gpu->stream, &mapped->reached, 1), "write a stream flag");
    TRY(gpu->driver->stream_wait64(gpu->stream, &mapped->go, (uint64_t)1 << 40),
        "wait for a stream flag");
    TRY(double_enqueue(gpu, gpu->memory, mapped->words), "launch a kernel");
    TRY(double_enqueue(gpu, mapped->words, gpu->memory), "launch a kernel");
    TRY(gpu->driver->stream_write32(gpu->stream, &mapped->done, 1), "write a stream flag");
    return COLL_OK;
}

static coll_status flag_await(struct tested_gpu *gpu, _Atomic uint32_t *flag, struct error *err)
{
    for (int state = GPU_NOT_READY; !*flag; usleep(100)) {
        if (!state)
            return error_set(err, COLL_ERR_DEVICE, "the host does not see a stream's flag");
        TRY(state == GPU_NOT_READY ? 0 : state, "run the stream");
        state = gpu->driver->stream_query(gpu->stream);
    }
    return COLL_OK;
}

/* Only the flags order the host with the GPU here, so this tests that memory is coherent too. */
static coll_status handshake_answer(struct tested_gpu *gpu, uint64_t seed, struct error *err)
{
    struct shared_page *page = gpu->page;
    if (flag_await(gpu, &page->reached, err))
        return err->status;
    usleep(10000);
    if (page->done)
        return error_set(err, COLL_ERR_DEVICE, "the stream did not wait for its flag");
    words_fill(page, seed);
    page->go = (uint64_t)1 << 41;
    if (flag_await(gpu, &page->done, err) || words_expect(page, seed, 4, err))
        return err->status;
    TRY(gpu->driver->stream_synchronize(gpu->stream), "run the stream");
    page->go = 0;
    page->reached = 0;
    page->done = 0;
    return COLL_OK;
}

static coll_status check_flags(struct tested_gpu *gpu, struct error *err)
{
    coll_status status = COLL_OK;
    for (uint64_t seed = 1; !status && seed <= 3; seed++)
        status = handshake_enqueue(gpu, err) ? err->status : handshake_answer(gpu, seed, err);
    return status;
}

static void on_graph_released(void *released)
{
    *(_Atomic bool *)released = true;
}

static coll_status check_graphs(struct tested_gpu *gpu, struct error *err)
{
    static _Atomic bool released;
    uint64_t id = 0;
    void *graph = NULL;
    void *executable = NULL;
    TRY(gpu->driver->capture_begin(gpu->stream), "begin a capture");
    TRY(gpu->driver->capture_describe(gpu->stream, &id, &graph), "describe a capture");
    int refusal = gpu->driver->graph_on_release(graph, on_graph_released, &released);
    if (handshake_enqueue(gpu, err))
        return err->status;
    TRY(gpu->driver->capture_end(gpu->stream, &executable), "end a capture");
    if (refusal == API_NOT_SUPPORTED)
        return error_set(err, COLL_ERR_UNSUPPORTED, "graphs need ROCm 6.2 or later");
    TRY(refusal, "attach an object to a graph");

    for (uint64_t seed = 4; seed <= 6; seed++) {
        TRY(gpu->driver->graph_launch(executable, gpu->stream), "launch a graph");
        if (handshake_answer(gpu, seed, err))
            return err->status;
    }
    if (released)
        return error_set(err, COLL_ERR_DEVICE, "a live graph released its objects");
    TRY(gpu->driver->graph_destroy(executable), "destroy a graph");
    return COLL_OK;
}

static coll_status import_double(struct tested_gpu *gpu, void *base, struct error *err)
{
    TRY(double_enqueue(gpu, base, base), "launch a kernel");
    TRY(gpu->driver->stream_synchronize(gpu->stream), "run a kernel on imported memory");
    return COLL_OK;
}

/* The daemon's part: imports the memory, and any virtual memory, and doubles the words in each. */
static coll_status importer_serve(struct tested_gpu *gpu, enum gpu_vendor vendor, struct error *err)
{
    uint8_t handle[GPU_HANDLE_BYTES];
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    poll(&(struct pollfd){.fd = gpu->importer, .events = POLLIN}, 1, -1);
    if (frame_receive(gpu->importer, handle, sizeof handle, fds) != sizeof handle)
        return COLL_OK;
    gpu->driver = gpu_driver_load(vendor, err);
    if (!gpu->driver || check_open(gpu, err))
        return err->status;
    void *base = NULL;
    size_t bytes = 0;
    TRY(gpu->driver->ipc_open(handle, &base, &bytes), "import memory");
    if (bytes < SELFTEST_ARENA_BYTES)
        return error_set(err, COLL_ERR_DEVICE, "an import has only %zu bytes", bytes);
    if (import_double(gpu, base, err))
        return err->status;
    TRY(gpu->driver->ipc_close(base), "close an import");
    if (fds[0] < 0)
        return COLL_OK;
    TRY(gpu->driver->virtual_import(fds[0], GPU_PAGE_BYTES, true, &base), "import virtual memory");
    if (import_double(gpu, base, err))
        return err->status;
    TRY(gpu->driver->virtual_unmap(base, GPU_PAGE_BYTES), "unmap virtual memory");
    return COLL_OK;
}

/* A driver does not survive a fork, so this comes first. Returns the socket, or -1. */
static int importer_start(enum gpu_vendor vendor, int device)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets))
        return -1;
    pid_t child = fork();
    close(sockets[child == 0]);
    if (child)
        return sockets[1];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct error err = {0};
    importer_serve(&(struct tested_gpu){.device = device, .importer = sockets[0]}, vendor, &err);
    send(sockets[0], &err, sizeof err, MSG_NOSIGNAL);
    _exit(EXIT_SUCCESS);
}

static coll_status words_copy(struct tested_gpu *gpu, void *to, const void *from, struct error *err)
{
    TRY(gpu->driver->stream_copy(gpu->stream, to, from, BYTES), "copy");
    TRY(gpu->driver->stream_synchronize(gpu->stream), "copy");
    return COLL_OK;
}

/* Where there is no virtual memory, coll_mem_alloc() does without. */
static coll_status check_sharing(struct tested_gpu *gpu, struct error *err)
{
    uint8_t handle[GPU_HANDLE_BYTES];
    void *memories[2] = {gpu->memory};
    CLEANUP(close_fd) int fd = -1;
    if (gpu->driver->virtual_alloc && !gpu->driver->virtual_alloc(GPU_PAGE_BYTES, &memories[1]))
        TRY(gpu->driver->virtual_export(memories[1], &fd), "export virtual memory");
    words_fill(gpu->page, 7);
    for (size_t i = 0; i < 2 && memories[i]; i++)
        if (words_copy(gpu, memories[i], gpu->page->words, err))
            return err->status;
    TRY(gpu->driver->ipc_export(gpu->memory, handle), "export memory");
    if (frame_send(gpu->importer, handle, sizeof handle, &fd, fd >= 0) != sizeof handle ||
        recv(gpu->importer, err, sizeof *err, 0) != sizeof *err)
        return error_set(err, COLL_ERR_DEVICE, "the process that imports died");
    for (size_t i = 0; !err->status && i < 2 && memories[i]; i++)
        if (!words_copy(gpu, gpu->page->words, memories[i], err))
            words_expect(gpu->page, 7, 2, err);
    return err->status;
}

/* The next GPU that this one reaches, or itself. */
static int peer_find(const struct tested_gpu *gpu)
{
    int count = 0;
    bool reaches = false;
    gpu->driver->device_count(&count);
    for (int step = 1; step < count; step++)
        if (!gpu->driver->device_reaches(gpu->device, (gpu->device + step) % count, &reaches) &&
            reaches)
            return (gpu->device + step) % count;
    return gpu->device;
}

static coll_status check_peer(struct tested_gpu *gpu, struct error *err)
{
    int peer = peer_find(gpu);
    if (peer == gpu->device)
        return error_set(err, COLL_ERR_UNSUPPORTED, "it reaches no other GPU");
    struct gpu_scope scope;
    void *far = NULL;
    TRY(gpu->driver->enter(peer, &scope), "open the peer");
    int refusal = gpu->driver->memory_alloc(BYTES, &far);
    gpu->driver->leave(&scope);
    TRY(refusal, "allocate on the peer");
    TRY(gpu->driver->device_enable_peer(peer), "enable peer access");
    words_fill(gpu->page, 8);
    TRY(double_enqueue(gpu, far, gpu->mapped->words), "launch a kernel");
    TRY(double_enqueue(gpu, gpu->mapped->words, far), "launch a kernel");
    TRY(gpu->driver->stream_synchronize(gpu->stream), "run a kernel on the peer's memory");
    return words_expect(gpu->page, 8, 4, err);
}

static coll_status check_collectives(struct tested_gpu *gpu, struct error *err)
{
    return selftest_direct(gpu->driver, gpu->device, gpu->device, err);
}

static coll_status check_links(struct tested_gpu *gpu, struct error *err)
{
    int peer = peer_find(gpu);
    if (peer == gpu->device)
        return error_set(err, COLL_ERR_UNSUPPORTED, "it reaches no other GPU");
    return selftest_direct(gpu->driver, gpu->device, peer, err);
}

/* COLL_ERR_UNSUPPORTED means skipped. Graphs are last: a failed capture spoils the stream. */
static const struct {
    const char *name;
    coll_status (*run)(struct tested_gpu *gpu, struct error *err);
} checks[] = {
    {"open", check_open},
    {"pointers", check_pointers},
    {"arithmetic", check_arithmetic},
    {"sharing", check_sharing},
    {"peer-access", check_peer},
    {"stream-flags", check_flags},
    {"collectives", check_collectives},
    {"links", check_links},
    {"graphs", check_graphs},
};
_Static_assert(ARRAY_SIZE(checks) == SELFTEST_GPU_CHECKS, "every check has an outcome");

const char *selftest_gpu_check_name(unsigned check)
{
    return checks[check].name;
}

void selftest_gpu(enum gpu_vendor vendor, int device,
                  struct check_outcome outcomes[SELFTEST_GPU_CHECKS])
{
    struct tested_gpu gpu = {.device = device, .importer = importer_start(vendor, device)};
    gpu.driver = gpu_driver_load(vendor, &outcomes[0].reason);
    for (unsigned i = 0; i < SELFTEST_GPU_CHECKS && outcomes[0].result != CHECK_FAILED; i++) {
        coll_status status =
            gpu.driver ? checks[i].run(&gpu, &outcomes[i].reason) : COLL_ERR_DEVICE;
        outcomes[i].result = !status                          ? CHECK_PASSED
                             : status == COLL_ERR_UNSUPPORTED ? CHECK_SKIPPED
                                                              : CHECK_FAILED;
    }
}

void selftest_list_gpus(enum gpu_vendor vendor, struct gpu_inventory *inventory)
{
    const struct gpu_driver *driver = gpu_driver_load(vendor, &inventory->absence);
    if (!driver)
        return;
    int count = 0;
    driver->device_count(&count);
    inventory->version = driver->version;
    for (; inventory->count < count && inventory->count < SELFTEST_MAX_GPUS; inventory->count++)
        driver->device_describe(inventory->count, &inventory->gpus[inventory->count]);
}
