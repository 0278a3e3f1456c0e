/* Lays out a rank's plan across nodes for its kernel (kernels/direct/network_plan.h). */
#pragma once

#include "kernels/direct/network_plan.h"
#include "plan/executor/executor.h"

size_t device_plan_bytes(const struct plan *plan);

/* Takes zeroed memory. Fills in all but where the berths and the queue are. */
void device_plan_fill(struct device_plan *device, const struct plan *plan, bool eager);

/* See enum step_arithmetic. */
uint32_t device_arithmetic(const struct arithmetic *arithmetic);
