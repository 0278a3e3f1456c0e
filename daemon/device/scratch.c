#include "daemon/device/scratch.h"

#include "daemon/core/worker.h"
#include "daemon/net/net.h"

#include <sys/mman.h>

#define SMALLEST (64 * KIB)
#define KEPT_FOR (5 * SECOND)
/* No user is charged for idle buffers. */
#define MOST_IDLE_BYTES (1024 * MIB)

static struct list idle = {&idle, &idle}; /* the longest idle first */
static uint64_t idle_bytes;
static _Atomic uint64_t total_bytes;

static void scratch_release(struct message *message);

/* A pin lasts only as long as its GPU is open, so using such a buffer would keep that open. */
static bool scratch_holds_idle_gpu(const struct scratch *scratch)
{
    for (int vendor = 0; vendor < GPU_VENDOR_COUNT; vendor++)
        if (scratch->pins[vendor].device && !scratch->pins[vendor].device->regions)
            return true;
    return false;
}

struct scratch *scratch_take(size_t bytes)
{
    bytes = power_of_two_floor(2 * max_u64(bytes, SMALLEST) - 1);
    for (struct list *node = idle.previous; node != &idle; node = node->previous) {
        struct scratch *scratch = CONTAINER_OF(node, struct scratch, node);
        if (scratch->bytes == bytes && !scratch_holds_idle_gpu(scratch)) {
            list_remove(node);
            idle_bytes -= bytes;
            return scratch;
        }
    }
    struct scratch *scratch = calloc(1, sizeof *scratch);
    void *base = scratch
                     ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
    if (base == MAP_FAILED) {
        free(scratch);
        return NULL;
    }
    madvise(base, bytes, MADV_HUGEPAGE);
    scratch->base = base;
    scratch->bytes = bytes;
    total_bytes += bytes;
    return scratch;
}

void scratch_return(struct scratch *scratch)
{
    if (!scratch)
        return;
    if (scratch->spoiled) {
        worker_post(&scratch->release, scratch_release);
        return;
    }
    scratch->idle_since = 0; /* The next trim reads the clock for it. */
    idle_bytes += scratch->bytes;
    list_append(&idle, &scratch->node);
}

int scratch_pin(struct scratch *scratch, const struct gpu_driver *driver, struct device *device,
                int ordinal)
{
    struct pin *pin = &scratch->pins[driver->vendor];
    if (pin->driver)
        return 0;
    void *mapped;
    int error = driver->host_register(scratch->base, scratch->bytes, &mapped);
    if (error)
        return error;
    *pin = (struct pin){driver, device, ordinal, mapped};
    device->pins++;
    return 0;
}

static void scratch_release(struct message *message)
{
    struct scratch *scratch = CONTAINER_OF(message, struct scratch, release);
    for (int vendor = 0; vendor < GPU_VENDOR_COUNT; vendor++) {
        const struct pin *pin = &scratch->pins[vendor];
        struct gpu_scope scope;
        if (pin->driver && !pin->driver->enter(pin->ordinal, &scope)) {
            pin->driver->host_unregister(scratch->base);
            pin->driver->leave(&scope);
        }
        if (pin->device)
            pin->device->pins--;
    }
    if (net_pool_destroy(scratch->pool))
        munmap(scratch->base, scratch->bytes);
    total_bytes -= scratch->bytes;
    free(scratch);
}

uint64_t scratch_trim(uint64_t now)
{
    for (struct list *node = idle.previous; node != &idle; node = node->previous) {
        struct scratch *scratch = CONTAINER_OF(node, struct scratch, node);
        if (scratch->idle_since)
            break;
        scratch->idle_since = now;
    }
    list_for_each(struct scratch, scratch, &idle, node) {
        if (now != UINT64_MAX && now - scratch->idle_since < KEPT_FOR &&
            idle_bytes <= MOST_IDLE_BYTES)
            return scratch->idle_since + KEPT_FOR;
        list_remove(&scratch->node);
        idle_bytes -= scratch->bytes;
        worker_post(&scratch->release, scratch_release);
    }
    return UINT64_MAX;
}

uint64_t scratch_total_bytes(void)
{
    return total_bytes;
}
