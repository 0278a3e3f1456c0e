/* The driver table, modules aside. The same tests serve a real GPU and the simulator. */
#include "gpu/hip_api.h"
#include "tests/gpu/fixture.h"
#include "tests/support/reference.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define IPC_BYTES (4 * MIB)

static int importer_socket = -1;

static void devices_are_described(UNUSED void **state)
{
    int count = 0;
    OK(gpu->device_count(&count));
    assert_true(count >= 1);
    struct gpu_info first;
    struct gpu_info info;
    OK(gpu->device_describe(0, &first));
    for (int device = 0; device < count; device++) {
        OK(gpu->device_describe(device, &info));
        char uuid[GPU_UUID_TEXT_SIZE];
        printf("%s, %s, %s, %s, concurrent: %d\n", info.name, info.architecture, info.pci_address,
               gpu_uuid_format(uuid, info.uuid), info.concurrent);
        if (gpu->vendor == GPU_HIP)
            assert_string_equal(info.architecture, "gfx942");
        else
            assert_memory_equal(info.architecture, "sm_", 3);
        assert_int_equal(strspn(info.pci_address, "0123456789abcdef:."), strlen("0000:3b:00.0"));
        assert_true(info.name[0] && info.memory_bytes >= 256 * MIB);
        assert_int_equal(memcmp(info.uuid, first.uuid, GPU_UUID_BYTES) == 0, device == 0);
        bool reaches = false;
        OK(gpu->device_reaches(0, device, &reaches));
        assert_true(reaches || device != 0);
    }
    assert_int_equal(gpu->device_describe(count, &info), API_INVALID_DEVICE);
    assert_ptr_equal(gpu_driver_in_use(), gpu);
}

static void faults_name_the_error(UNUSED void **state)
{
    void *pointer = NULL;
    struct error err;
    int error = gpu->memory_alloc((size_t)1 << 45, &pointer);
    assert_int_equal(gpu_error(&err, gpu, error, "allocate"), COLL_ERR_NO_MEMORY);
    assert_string_equal(err.text, "cannot allocate: CUDA_ERROR_OUT_OF_MEMORY");
    assert_int_equal(gpu_error(&err, gpu, 123456, "guess"), COLL_ERR_DEVICE);
    assert_string_equal(err.text, gpu->vendor == GPU_HIP ? "cannot guess: hipErrorUnknown"
                                                         : "cannot guess: an unknown CUDA error");

    char text[GPU_UUID_TEXT_SIZE];
    const uint8_t uuid[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 0xff};
    assert_string_equal(gpu_uuid_format(text, uuid), "GPU-00010203-0405-0607-0809-0a0b0c0d0eff");
}

static void *context_now(void)
{
    void *context = NULL;
    OK(cuda.context_get(&context));
    return context;
}

static void enter_is_undone_by_leave(UNUSED void **state)
{
    void *primary = context_now();
    int count = 0;
    OK(gpu->device_count(&count));
    struct gpu_scope outer;
    struct gpu_scope inner;
    OK(cuda.context_set(NULL));
    assert_int_equal(gpu->device_current(), -1);
    assert_int_equal(gpu->enter(count, &outer), API_INVALID_DEVICE);
    assert_int_equal(gpu->enter(-1, &outer), API_INVALID_DEVICE);

    OK(gpu->enter(0, &outer));
    assert_ptr_equal(context_now(), primary);
    OK(gpu->enter(count - 1, &inner));
    assert_int_equal(gpu->device_current(), count - 1);
    gpu->leave(&inner);
    assert_ptr_equal(context_now(), primary);
    gpu->leave(&outer);
    assert_null(context_now());
    OK(cuda.context_set(primary));
}

static void enter_keeps_the_applications_context(UNUSED void **state)
{
    void *own = NULL;
    struct gpu_scope scope;
    OK(extra.context_create(&own, 0, 0));
    OK(gpu->enter(0, &scope));
    assert_ptr_equal(context_now(), own);
    gpu->leave(&scope);
    assert_ptr_equal(context_now(), own);
    OK(extra.context_destroy(own));
}

static void enter_sets_the_threads_device(UNUSED void **state)
{
    int count = 0;
    struct gpu_scope outer;
    struct gpu_scope inner;
    OK(gpu->device_count(&count));
    assert_int_equal(gpu->enter(count, &outer), API_INVALID_DEVICE);
    assert_int_equal(gpu->enter(-1, &outer), API_INVALID_DEVICE);
    OK(gpu->enter(count - 1, &outer));
    OK(gpu->enter(0, &inner));
    assert_int_equal(gpu->device_current(), 0);
    gpu->leave(&inner);
    assert_int_equal(gpu->device_current(), count - 1);
    gpu->leave(&outer);
    assert_int_equal(gpu->device_current(), 0);
}

static void the_application_sees_none_of_our_errors(UNUSED void **state)
{
    void *runtime = dlopen(getenv("COLL_HIP_LIBRARY"), RTLD_LAZY | RTLD_NOLOAD);
    int (*last_error)(void) = (int (*)(void))dlsym(runtime, "hipGetLastError");
    uint8_t handle[GPU_HANDLE_BYTES];
    assert_int_not_equal(gpu->ipc_export(handle, handle), 0);
    assert_int_equal(last_error(), 0);
}

/* As a thread with no context sees it. */
static struct gpu_pointer describe(const void *pointer)
{
    void *context = context_now();
    struct gpu_pointer description;
    OK(cuda.context_set(NULL));
    gpu->pointer_describe(pointer, &description);
    OK(cuda.context_set(context));
    return description;
}

static void expect_range(const void *pointer, enum gpu_memory memory, void *base, size_t bytes,
                         bool exportable)
{
    struct gpu_pointer found = describe(pointer);
    assert_int_equal(found.memory, memory);
    assert_int_equal(found.device, 0);
    assert_ptr_equal(found.base, base);
    assert_int_equal(found.bytes, bytes);
    /* HIP knows only that managed memory cannot be exported. */
    assert_int_equal(found.exportable,
                     gpu->vendor == GPU_HIP ? memory == GPU_MEMORY_DEVICE : exportable);
    uint8_t handle[GPU_HANDLE_BYTES];
    assert_int_equal(gpu->ipc_export(base, handle) == 0, exportable);
}

static void allocations_are_described(UNUSED void **state)
{
    char *first = device_alloc(4096);
    expect_range(first + 4095, GPU_MEMORY_DEVICE, first, 4096, true);
    uint64_t id = describe(first).id;
    OK(gpu->memory_free(first));
    char *second = device_alloc(4096);
    assert_int_not_equal(describe(second).id, id);
    OK(gpu->memory_free(second));
    OK(gpu->memory_free(NULL));
}

static void other_device_memory_is_described(UNUSED void **state)
{
    size_t granule = 0;
    char *segments = segments_map(&granule);
    if (gpu->vendor == GPU_HIP)
        expect_range(segments + granule + 1, GPU_MEMORY_DEVICE, segments + granule, granule, false);
    else
        expect_range(segments + granule + 1, GPU_MEMORY_DEVICE, segments, 4 * granule, false);
    segments_unmap(segments, granule);

    void *pointer = NULL;
    OK(extra.pool_alloc(&pointer, MIB, stream));
    OK(gpu->stream_synchronize(stream));
    expect_range((char *)pointer + 1, GPU_MEMORY_DEVICE, pointer, MIB, false);
    OK(extra.pool_free(pointer, stream));

    OK(extra.managed_alloc(&pointer, MIB, CUDA_ATTACH_GLOBAL));
    expect_range((char *)pointer + 1, GPU_MEMORY_MANAGED, pointer, MIB, false);
    OK(gpu->memory_free(pointer));
}

static void host_memory_is_described(UNUSED void **state)
{
    void *pinned = NULL;
    assert_int_equal(describe(NULL).memory, GPU_MEMORY_UNKNOWN);
    assert_int_equal(describe(&pinned).memory, GPU_MEMORY_UNKNOWN);
    OK(extra.pinned_alloc(&pinned, 4096));
    assert_int_equal(describe(pinned).memory, GPU_MEMORY_PINNED);
    OK(extra.pinned_free(pinned));

    struct flags flags = flags_create();
    assert_int_equal(describe(flags.host + 1).memory, GPU_MEMORY_PINNED);
    flags_destroy(flags);
    assert_int_equal(describe(flags.host + 1).memory, GPU_MEMORY_UNKNOWN);
}

static void copies_cross_every_kind_of_memory(UNUSED void **state)
{
    uint8_t sent[1001];
    uint8_t got[sizeof sent] = {0};
    reference_fill(sent, sizeof sent, COLL_UINT8, 1);
    size_t granule = 0;
    char *segments = segments_map(&granule);
    char *seam = segments + granule - 500;
    char *plain = device_alloc(sizeof sent + 3);
    struct flags pinned = flags_create();

    OK(gpu->stream_copy(stream, plain + 3, sent, sizeof sent));
    OK(gpu->stream_copy(stream, seam, plain + 3, sizeof sent));
    OK(gpu->memory_fill(seam + 10, 7, 20, stream));
    OK(gpu->stream_copy(stream, pinned.host, seam, sizeof sent));
    OK(gpu->stream_copy(stream, plain, pinned.mapped, sizeof sent));
    device_read(got, plain, sizeof got);
    memset(sent + 10, 7, 20);
    assert_memory_equal(got, sent, sizeof sent);

    flags_destroy(pinned);
    OK(gpu->memory_free(plain));
    segments_unmap(segments, granule);
}

static void uploads_move_exactly_their_bytes(UNUSED void **state)
{
    enum { ROOM = 128 * KIB };
    static const size_t sizes[] = {1, 2, 3, 1000, 1001, 64 * KIB - 1, 64 * KIB + 1};
    static _Alignas(4096) unsigned char pinned[ROOM], seen[ROOM];
    void *mapped;
    char *memory = device_alloc(ROOM);
    OK(gpu->host_register(pinned, ROOM, &mapped));
    for (size_t i = 0; i < ROOM; i++)
        pinned[i] = (unsigned char)(i % 251 + 1);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        OK(gpu->memory_fill(memory, 0, ROOM, stream));
        OK(gpu->stream_upload(stream, memory + 1, pinned + i, sizes[i]));
        device_read(seen, memory, ROOM);
        assert_memory_equal(seen + 1, pinned + i, sizes[i]);
        assert_int_equal(seen[0] | seen[1 + sizes[i]], 0);
    }
    OK(gpu->host_unregister(pinned));
    OK(gpu->memory_free(memory));
}

static void flags_and_events_order_streams(UNUSED void **state)
{
    struct flags flags = flags_create();
    void *other = NULL;
    void *event = NULL;
    OK(gpu->stream_create(&other));
    OK(gpu->event_create(&event));
    const uint64_t level = ((uint64_t)1 << 40) + 5;
    flags.host[0] = level - 1;
    OK(gpu->stream_write32(stream, &flags.mapped[1], 11));
    OK(gpu->stream_wait64(stream, &flags.mapped[0], level));
    OK(gpu->event_record(event, stream));
    OK(gpu->stream_wait_event(other, event));
    OK(gpu->stream_write32(other, &flags.mapped[2], 22));

    assert_int_equal(flag_await(&flags.host[1]), 11);
    OK(gpu->stream_synchronize(NULL)); /* The default stream does not wait for ours. */
    assert_int_equal(gpu->stream_query(stream), GPU_NOT_READY);
    assert_int_equal(gpu->event_query(event), GPU_NOT_READY);
    assert_int_equal(flags.host[2], 0);
    flags.host[0] = (uint64_t)1 << 41; /* Its low half alone would not do. */
    OK(gpu->stream_synchronize(other));
    assert_int_equal(flags.host[2], 22);
    OK(gpu->event_query(event));
    OK(gpu->stream_query(other));

    OK(gpu->event_destroy(event));
    OK(gpu->stream_destroy(other));
    flags_destroy(flags);
}

static void default_streams_work(UNUSED void **state)
{
    struct flags flags = flags_create();
    for (uintptr_t handle = 0; handle <= API_STREAM_PER_THREAD; handle++) {
        int device = -1;
        uint64_t id = 1;
        OK(gpu->stream_device((void *)handle, &device));
        assert_int_equal(device, 0);
        OK(gpu->capture_describe((void *)handle, &id, NULL));
        assert_int_equal(id, 0);
        OK(gpu->stream_write32((void *)handle, flags.mapped, (uint32_t)handle + 1));
        OK(gpu->stream_synchronize((void *)handle));
        assert_int_equal(flags.host[0], handle + 1);
    }
    flags_destroy(flags);
}

static void streams_know_their_device(UNUSED void **state)
{
    int count = 0;
    int device = -1;
    void *far = NULL;
    struct gpu_scope scope;
    OK(gpu->device_count(&count));
    OK(gpu->enter(count - 1, &scope));
    OK(gpu->stream_create(&far));
    gpu->leave(&scope);

    void *context = context_now();
    OK(cuda.context_set(NULL));
    OK(gpu->stream_device(far, &device));
    assert_int_equal(device, count - 1);
    assert_int_equal(gpu->stream_device(NULL, &device),
                     gpu->vendor == GPU_HIP ? 0 : CUDA_INVALID_CONTEXT);
    assert_null(context_now());
    OK(cuda.context_set(context));
    OK(gpu->stream_destroy(far));
}

static void thread_note(void *flag)
{
    *(_Atomic uint64_t *)flag = (uint64_t)pthread_self();
}

static void graphs_are_released_after_their_last_replay(UNUSED void **state)
{
    static _Atomic uint64_t released_on;
    if (gpu->vendor == GPU_HIP && gpu->version < HIP_RELEASE(6, 2)) {
        assert_int_equal(gpu->graph_on_release(NULL, thread_note, &released_on), API_NOT_SUPPORTED);
        return;
    }
    struct flags flags = flags_create();
    uint64_t id = 0;
    void *graph = NULL;
    void *executable = NULL;
    OK(gpu->capture_begin(stream));
    OK(gpu->capture_describe(stream, &id, &graph));
    OK(gpu->graph_on_release(graph, thread_note, &released_on));
    OK(gpu->stream_write32(stream, &flags.mapped[1], 1));
    OK(gpu->stream_wait64(stream, &flags.mapped[0], 1));
    OK(gpu->capture_end(stream, &executable));
    assert_int_equal(flags.host[1], 0);

    OK(gpu->graph_launch(executable, stream));
    assert_int_equal(flag_await(&flags.host[1]), 1);
    assert_int_equal(released_on, 0);
    flags.host[0] = 1;
    OK(gpu->graph_destroy(executable));
    OK(gpu->stream_synchronize(stream));
    assert_int_not_equal(flag_await(&released_on), 0);
    flags_destroy(flags);
}

static void a_scope_may_allocate_during_capture(UNUSED void **state)
{
    uint64_t first = 0;
    uint64_t second = 0;
    int device = -1;
    void *executable = NULL;
    struct gpu_scope scope;
    OK(gpu->capture_begin(stream));
    OK(gpu->stream_device(stream, &device));
    assert_int_equal(device, 0);
    OK(gpu->enter(0, &scope));
    void *memory = device_alloc(MIB);
    struct flags flags = flags_create();
    gpu->leave(&scope);
    assert_int_equal(describe(memory).memory, GPU_MEMORY_DEVICE);
    OK(gpu->memory_fill(memory, 0, MIB, stream));
    OK(gpu->capture_describe(stream, &first, NULL));
    OK(gpu->capture_end(stream, &executable));
    OK(gpu->graph_destroy(executable));

    /* Outside a scope, the same call spoils the capture. */
    void *refused = NULL;
    OK(gpu->capture_begin(stream));
    OK(gpu->capture_describe(stream, &second, NULL));
    assert_true(first && second && first != second);
    assert_int_equal(gpu->memory_alloc(MIB, &refused), CUDA_CAPTURE_UNSUPPORTED);
    assert_int_equal(gpu->capture_describe(stream, &second, NULL), API_CAPTURE_INVALIDATED);
    assert_int_equal(gpu->capture_end(stream, &executable), API_CAPTURE_INVALIDATED);
    flags_destroy(flags);
    OK(gpu->memory_free(memory));
}

/* In a child that was forked before the driver started. Copies the first byte over the last. */
static int importer_run(int socket)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* Outside a test, CMocka would fail without a word. */
    uint8_t handle[GPU_HANDLE_BYTES];
    if (recv(socket, handle, sizeof handle, 0) != sizeof handle || !fixture_open())
        return 1;
    void *base = NULL;
    size_t bytes = 0;
    OK(gpu->ipc_open(handle, &base, &bytes));
    device_write((char *)base + bytes - 1, base, 1);
    OK(gpu->ipc_close(base));
    return send(socket, &bytes, sizeof bytes, MSG_NOSIGNAL) != sizeof bytes;
}

static void memory_is_shared_with_another_process(UNUSED void **state)
{
    char *memory = device_alloc(IPC_BYTES);
    OK(gpu->memory_fill(memory, 0, IPC_BYTES, stream));
    device_write(memory, "x", 1);
    uint8_t handle[GPU_HANDLE_BYTES];
    void *base = NULL;
    size_t bytes = 0;
    OK(gpu->ipc_export(memory, handle));
    assert_int_not_equal(gpu->ipc_open(handle, &base, &bytes), 0);

    assert_int_equal(send(importer_socket, handle, sizeof handle, MSG_NOSIGNAL), sizeof handle);
    assert_int_equal(recv(importer_socket, &bytes, sizeof bytes, 0), sizeof bytes);
    assert_int_equal(bytes, IPC_BYTES);
    char last = 0;
    device_read(&last, memory + IPC_BYTES - 1, 1);
    assert_int_equal(last, 'x');
    OK(gpu->memory_free(memory));
}

static void virtual_memory_is_unmapped_beside_a_waiting_stream(UNUSED void **state)
{
    const size_t bytes = 4 * MIB;
    void *own = NULL, *imported = NULL;
    struct gpu_pointer where;
    int fd = -1;
    char last = 0;
    if (gpu->virtual_alloc(bytes, &own) == API_NOT_SUPPORTED)
        skip(); /* Some GPUs lack peer access. */
    gpu->pointer_describe((char *)own + MIB, &where);
    assert_true(where.exportable && where.is_virtual && where.base == own && where.bytes == bytes);
    device_write((char *)own + bytes - 1, "x", 1);
    OK(gpu->virtual_export(own, &fd));
    assert_int_not_equal(gpu->virtual_import(fd, bytes / 2, false, &imported), 0);
    assert_int_not_equal(gpu->virtual_import(fd, bytes * 2, false, &imported), 0);
    OK(gpu->virtual_import(fd, bytes, true, &imported));
    close(fd);
    OK(gpu->virtual_unmap(own, bytes));
    device_read(&last, (char *)imported + bytes - 1, 1);
    assert_int_equal(last, 'x');

    struct flags flags = flags_create();
    OK(gpu->stream_wait64(stream, flags.mapped, 1));
    OK(gpu->virtual_unmap(imported, bytes));
    *flags.host = 1;
    OK(gpu->stream_synchronize(stream));
    flags_destroy(flags);
}

static int tests_run(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(devices_are_described),
        cmocka_unit_test(faults_name_the_error),
        cmocka_unit_test(allocations_are_described),
        cmocka_unit_test(other_device_memory_is_described),
        cmocka_unit_test(host_memory_is_described),
        cmocka_unit_test(copies_cross_every_kind_of_memory),
        cmocka_unit_test(uploads_move_exactly_their_bytes),
        cmocka_unit_test(memory_is_shared_with_another_process),
        cmocka_unit_test(flags_and_events_order_streams),
        cmocka_unit_test(default_streams_work),
        cmocka_unit_test(streams_know_their_device),
        cmocka_unit_test(graphs_are_released_after_their_last_replay),
        cmocka_unit_test(a_scope_may_allocate_during_capture),
    };
    const struct CMUnitTest of_cuda[] = {
        cmocka_unit_test(virtual_memory_is_unmapped_beside_a_waiting_stream),
        cmocka_unit_test(enter_is_undone_by_leave),
        cmocka_unit_test(enter_keeps_the_applications_context),
    };
    const struct CMUnitTest of_hip[] = {
        cmocka_unit_test(enter_sets_the_threads_device),
        cmocka_unit_test(the_application_sees_none_of_our_errors),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return failures + (gpu->vendor == GPU_HIP ? cmocka_run_group_tests(of_hip, NULL, NULL)
                                              : cmocka_run_group_tests(of_cuda, NULL, NULL));
}

int main(void)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets))
        return 1;
    pid_t importer = fork();
    close(sockets[importer == 0]);
    if (importer == 0)
        _exit(importer_run(sockets[0]));
    importer_socket = sockets[1];
    int status = fixture_open() ? tests_run() : 77;
    close(importer_socket);
    waitpid(importer, NULL, 0);
    return status;
}
