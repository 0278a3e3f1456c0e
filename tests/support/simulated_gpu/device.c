/* The simulated machine, as the environment describes it. */
#include "base/text.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <stdio.h>
#include <string.h>

struct machine machine;
static bool forked;

static uint64_t setting(const char *name, uint64_t fallback, uint64_t max)
{
    const char *text = getenv(name);
    uint64_t value = fallback;
    if (text && !text_to_number(text, max, &value)) {
        fprintf(stderr, "simulated GPU: %s must be a number up to %ju\n", name, (uintmax_t)max);
        abort();
    }
    return value;
}

/* As in the real driver, the list ends at the first entry that names no GPU. */
static void devices_select(int physical_count)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    machine.device_count = 0;
    while (machine.device_count < physical_count) {
        long physical = machine.device_count;
        if (list) {
            char *end = NULL;
            physical = strtol(list, &end, 10);
            if (end == list || physical < 0 || physical >= physical_count)
                break;
            list = end + (*end == ',');
        }
        machine.physical_ids[machine.device_count++] = (int)physical;
    }
}

/* The driver does not survive a fork. */
static void fork_child(void)
{
    pthread_mutex_init(&simulator_lock, NULL);
    simulator_started = false;
    forked = true;
}

static int machine_start(void)
{
    devices_select((int)setting("SIMULATED_GPUS", 1, MAX_GPUS));
    if (!machine.device_count)
        return API_NO_DEVICE;
    machine.direct_threads =
        (unsigned)power_of_two_floor(max_u64(setting("SIMULATED_BLOCK_THREADS", 2, 512), 1));
    machine.queues = (unsigned)setting("CUDA_DEVICE_MAX_CONNECTIONS", 0, MAX_QUEUES);
    machine.queue_depth = setting("SIMULATED_QUEUE_DEPTH", 0, 65536);
    machine.mps = setting("SIMULATED_MPS", 0, 1);
    machine.peer_access = setting("SIMULATED_PEER_ACCESS", 1, 1);
    machine.stale_imports = setting("SIMULATED_STALE_IMPORTS", 0, 1);
    machine.refuse_context = setting("SIMULATED_REFUSE_CONTEXT", 0, 1);
    machine.mapping_waits = setting("SIMULATED_MAPPING_WAITS", 0, 1);
    machine.memory_bytes = setting("SIMULATED_MEMORY_MIB", 16384, 65536) * MIB;
    const char *name = getenv("SIMULATED_MACHINE");
    snprintf(machine.name, sizeof machine.name, "%s", name ? name : "");
    if (!arena_create() || pthread_atfork(NULL, NULL, fork_child))
        return API_OUT_OF_MEMORY;
    simulator_started = true;
    return 0;
}

int cuInit(unsigned flags)
{
    if (flags || forked)
        return flags ? API_INVALID_VALUE : CUDA_NOT_INITIALIZED;
    pthread_mutex_lock(&simulator_lock);
    int error = simulator_started ? 0 : machine_start();
    pthread_mutex_unlock(&simulator_lock);
    return error;
}

int cuDriverGetVersion(int *version)
{
    *version = (int)setting("SIMULATED_VERSION", 13000, 99999);
    return 0;
}

int cuGetErrorName(int error, const char **name)
{
    static const struct {
        int error;
        const char *name;
    } names[] = {
        {0, "CUDA_SUCCESS"},
        {API_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
        {API_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
        {CUDA_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED"},
        {CUDA_DEVICE_UNAVAILABLE, "CUDA_ERROR_DEVICE_UNAVAILABLE"},
        {API_NO_DEVICE, "CUDA_ERROR_NO_DEVICE"},
        {API_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE"},
        {CUDA_INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE"},
        {CUDA_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
        {CUDA_ALREADY_MAPPED, "CUDA_ERROR_ALREADY_MAPPED"},
        {CUDA_PEER_ACCESS_UNSUPPORTED, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"},
        {CUDA_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE"},
        {CUDA_ILLEGAL_STATE, "CUDA_ERROR_ILLEGAL_STATE"},
        {CUDA_NOT_FOUND, "CUDA_ERROR_NOT_FOUND"},
        {GPU_NOT_READY, "CUDA_ERROR_NOT_READY"},
        {CUDA_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"},
        {API_ALREADY_REGISTERED, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
        {CUDA_NOT_REGISTERED, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
        {API_PEER_ALREADY_ENABLED, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED"},
        {API_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED"},
        {CUDA_CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
        {API_CAPTURE_INVALIDATED, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"},
        {CUDA_CAPTURE_MERGE, "CUDA_ERROR_STREAM_CAPTURE_MERGE"},
        {CUDA_CAPTURE_UNMATCHED, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED"},
        {CUDA_CAPTURE_UNJOINED, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED"},
        {CUDA_CAPTURE_ISOLATION, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION"},
        {CUDA_CAPTURE_IMPLICIT, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"},
        {CUDA_CAPTURED_EVENT, "CUDA_ERROR_CAPTURED_EVENT"},
        {CUDA_CAPTURE_WRONG_THREAD, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD"},
    };
    *name = NULL;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (names[i].error == error)
            *name = names[i].name;
    return *name ? 0 : API_INVALID_VALUE;
}

bool device_exists(int device)
{
    return device >= 0 && device < machine.device_count;
}

static int device_check(int device)
{
    ENTER(NEEDS_INIT);
    return device_exists(device) ? 0 : API_INVALID_DEVICE;
}

int cuDeviceGetCount(int *count)
{
    ENTER(NEEDS_INIT);
    *count = machine.device_count;
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return device_check(ordinal);
}

int cuDeviceGetName(char *name, int size, int device)
{
    snprintf(name, (size_t)size, "Simulated GPU");
    return device_check(device);
}

int cuDeviceGetUuid_v2(api_uuid *uuid, int device)
{
    int error = device_check(device);
    if (error)
        return error;
    uint64_t physical = (uint64_t)machine.physical_ids[device];
    uint64_t halves[] = {hash_mix(1, physical << 8), hash_mix(2, physical << 8)};
    memcpy(uuid, halves, sizeof halves);
    return 0;
}

int cuDeviceGetPCIBusId(char *address, int size, int device)
{
    int error = device_check(device);
    if (!error)
        snprintf(address, (size_t)size, "0000:%02X:00.0",
                 0xe0U + (unsigned)machine.physical_ids[device]);
    return error;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    int error = device_check(device);
    *bytes = machine.memory_bytes;
    return error;
}

int cuDeviceCanAccessPeer(int *reaches, int device, int peer)
{
    int error = device_check(device);
    *reaches = machine.peer_access && device != peer;
    return error ? error : device_check(peer);
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    int error = device_check(device);
    if (attribute == CUDA_DEVICE_MAJOR)
        *value = 9;
    else if (attribute == CUDA_DEVICE_PROCESSORS)
        *value = 32;
    else if (attribute == CUDA_DEVICE_VIRTUAL_FOR_NICS)
        *value = 1;
    else if (attribute == CUDA_DEVICE_FLUSH_OPTIONS)
        *value = CUDA_FLUSH_BY_HOST;
    else if (attribute == CUDA_DEVICE_MINOR || attribute == CUDA_DEVICE_WRITES_ORDERING)
        *value = 0;
    else if (attribute == CUDA_DEVICE_MPS_ENABLED)
        *value = machine.mps;
    else
        return API_INVALID_VALUE;
    return error;
}
