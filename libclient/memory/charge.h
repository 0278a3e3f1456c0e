/*
 * A charge counts a kept import against its GPU's total (import.h). The allocation's entry holds
 * it, and so does each captured call that uses the memory, since the daemon keeps the import for
 * those too. Any thread may call these.
 */
#pragma once

#include "libclient/client/device.h"

#define LARGE_ALLOCATION (64 * MIB)

struct import_charge {
    _Atomic uint32_t holders;
    struct client_device *device;
    uint64_t bytes;
    bool is_excess; /* It passed the total, so only graphs may keep it. */
};

/* NULL if memory runs out, or if it would pass the total and need not be taken. */
struct import_charge *import_charge_take(struct client_device *device, uint64_t bytes, bool must);

/* Takes NULL. */
void import_charge_drop(struct import_charge *charge);
