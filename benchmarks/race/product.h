/* Matrix products by cuBLAS, on a rank's second stream. They last until the process ends. */
#pragma once

#include "benchmarks/race/rank.h"

struct product;

/* Returns NULL if there is no cuBLAS that works, and writes "skipped" and the cause. */
struct product *product_open(const struct race_rank *rank, char *refusal, size_t size);

/* Runs a few products of bfloat16 matrices of 4096 by 4096, and waits for them. */
void product_run(const struct product *product);
