/* Where host memory lies that a device reads and writes. */
#pragma once

#include <stddef.h>

/*
 * Has the pages of a mapping that nobody has touched yet come from the NUMA node of a PCI device,
 * whichever process touches them. Launchers such as torchrun bind no rank, so the first to touch
 * them may run on any socket. It does nothing if the thread has a policy, as from numactl, or if
 * the kernel knows no such node or refuses.
 */
void numa_place_near(const char *pci_address, void *base, size_t bytes);
