/*
 * A failure holds a communicator's streams, and a program that only waits for them never asks why.
 * So one thread, which runs while there are communicators, polls them and prints the verdict.
 */
#pragma once

#include "libclient/nccl/comm/communicator.h"

/* Returns false if the thread cannot start. */
bool watchdog_add(ncclComm_t comm);

/* Afterwards the thread no longer uses the communicator. */
void watchdog_remove(ncclComm_t comm);
