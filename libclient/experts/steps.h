/* The steps of a dispatch or a combine, on the host or on a stream whose GPU is current. */
#pragma once

#include "libclient/experts/experts.h"

/*
 * Takes the steps that are left, or pauses. A step that fails fails the communicator, and the
 * results are then poisoned.
 */
coll_status steps_run(struct coll_experts *experts, struct experts_run *run, struct error *err);

/* Fails the communicator if a kernel has asked for that. From any thread. */
void fault_report(struct coll_experts *experts);
