/* A node with an emulated GPU for each rank, on which the gpu-direct lane's kernel runs. */
#pragma once

#include "plan/gpu/work_list.h"

#include <pthread.h>

#define CHANNELS 2
#define ROOT 1
#define BUFFER_BYTES (8 * MIB)
#define GPU_BYTES (2 * BUFFER_BYTES + 64 * MIB)

struct node;

struct gpu {
    struct node *node;
    struct device_comm comm;
    struct kernel_log log;
    struct direct_work work;
    float *buffers[SIDE_COUNT];
    _Atomic uint64_t sent, received;
    _Atomic bool ended;
    pthread_t thread;
};

struct node {
    struct inbox_layout layout;
    char *memory;
    bool offers;
    void (*before_using)(struct gpu *own, struct gpu *other); /* its buffers; or NULL */
    struct gpu gpus[];
};

struct node *node_create(uint32_t size);
void node_free(struct node *node);

/* Fills the buffers and launches the call, on a thread that is then to be joined. */
void gpu_start(struct gpu *gpu, const struct signature *signature, uint32_t op_queue);

/* The same for a group of sends or receives, each of one element, on the kernel's short path. */
void gpu_start_messages(struct gpu *gpu, uint32_t op_queue, uint32_t count, uint32_t blocks);

void gpu_check_output(const struct gpu *gpu, const struct signature *signature);
