/*
 * The host as a device: the CPU copies and reduces on the engine's thread, in slices, so that no
 * communicator holds that thread for long. Its regions are memfds, which the control loop creates.
 */
#pragma once

#include "daemon/device/device.h"

extern struct device host_device;

/* Creates a sealed memfd of zeroes. Its size is fixed, so no client can make a mapping fault. */
coll_status host_create_file(const char *name, size_t bytes, int *fd, struct error *err);

/* For a client's descriptor: whether it is such a file, of that size. Takes -1. */
coll_status host_check_file(int fd, size_t bytes, struct error *err);

/* Before unmapping shared memory, during which no other thread can map. The contents stay. */
void host_empty_mapping(void *base, size_t bytes);

/* Fills in the region's memory. If it has a descriptor already, that is a client's. */
coll_status host_allocate(struct region *region, size_t bytes, struct error *err);

/* The same, from the memfd that the region has. */
coll_status host_map(struct region *region, size_t bytes, struct error *err);
