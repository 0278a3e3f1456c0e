#include "libclient/memory/charge.h"

#include "proto/limits.h"

/* NCCL takes as much for each communicator, so what fits beside that fits beside this. */
#define MOST_KEPT (1152 * MIB)
/* Large allocations leave some room to small ones, whose calls an import would slow the most. */
#define MOST_KEPT_LARGE (1088 * MIB)

static uint64_t charge_large_bytes(const struct import_charge *charge)
{
    return charge->bytes >= LARGE_ALLOCATION ? charge->bytes : 0;
}

/* The driver packs small allocations into one page, and an import holds all of that. */
struct import_charge *import_charge_take(struct client_device *device, uint64_t bytes, bool must)
{
    struct import_charge *charge = malloc(sizeof *charge);
    if (!charge)
        return NULL;
    *charge = (struct import_charge){1, device, round_up(bytes, GPU_PAGE_BYTES), false};
    device->kept_bytes += charge->bytes;
    device->kept_large_bytes += charge_large_bytes(charge);
    charge->is_excess =
        device->kept_bytes > MOST_KEPT || device->kept_large_bytes > MOST_KEPT_LARGE;
    if (must || !charge->is_excess)
        return charge;
    import_charge_drop(charge);
    return NULL;
}

void import_charge_drop(struct import_charge *charge)
{
    if (!charge || --charge->holders)
        return;
    charge->device->kept_bytes -= charge->bytes;
    charge->device->kept_large_bytes -= charge_large_bytes(charge);
    free(charge);
}
