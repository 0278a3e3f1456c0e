#include "tests/kernels/direct_node.h"

#include "proto/shm.h"
#include "tests/support/simulated_gpu/emulated_kernels.h"
#include "tests/support/unit.h"

#include <sys/mman.h>

struct node *node_create(uint32_t size)
{
    struct node *node = aligned_alloc(128, round_up(sizeof *node + size * sizeof *node->gpus, 128));
    assert_non_null(node);
    memset(node, 0, sizeof *node + size * sizeof *node->gpus);
    node->layout = plan_inbox(&(struct gpu_machine){size, 1, 132, CHANNELS, false});
    assert_true(2 * BUFFER_BYTES + inbox_bytes(&node->layout) <= GPU_BYTES);
    node->memory = mmap(NULL, size * GPU_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(node->memory != MAP_FAILED);
    for (uint32_t rank = 0; rank < size; rank++) {
        struct gpu *gpu = &node->gpus[rank];
        gpu->node = node;
        gpu->comm.table = (struct device_table){node->layout, rank, .log = &gpu->log};
        gpu->comm.table.latency_bounds[0] = UINT64_MAX;
        for (int side = 0; side < SIDE_COUNT; side++)
            gpu->buffers[side] = (float *)(node->memory + rank * GPU_BYTES + side * BUFFER_BYTES);
        for (uint32_t peer = 0; peer < size; peer++) {
            gpu->comm.imports[peer][0] = (uintptr_t)node->memory + peer * GPU_BYTES;
            gpu->comm.table.inboxes[peer] = node->memory + peer * GPU_BYTES + 2 * BUFFER_BYTES;
        }
    }
    return node;
}

void node_free(struct node *node)
{
    munmap(node->memory, node->layout.size * GPU_BYTES);
    free(node);
}

/* A GPU's inbox and buffers lie in its own part of the node's memory. */
static void link_count(void *context, const char *address, unsigned bytes, bool written)
{
    struct gpu *own = context;
    struct node *node = own->node;
    struct gpu *other = &node->gpus[(size_t)(address - node->memory) / GPU_BYTES];
    if (other == own)
        return;
    if (node->before_using && address < other->comm.table.inboxes[other->comm.table.rank])
        node->before_using(own, other);
    (written ? own : other)->sent += bytes;
    (written ? other : own)->received += bytes;
}

static void *gpu_run(void *argument)
{
    struct gpu *gpu = argument;
    direct_emulate(&gpu->work, &(struct emulation){1, link_count, NULL, gpu, NULL});
    gpu->ended = true;
    return NULL;
}

/* Small whole numbers, whose sums are exact. */
static float input_at(uint32_t rank, uint64_t index)
{
    return (float)(hash_mix(rank, index) % 100000);
}

static void gpu_launch(struct gpu *gpu, const struct work_list *list)
{
    gpu->ended = false;
    gpu->work = (struct direct_work){.batch_count = 1};
    memcpy(gpu->work.words, list->words, list->count * sizeof *list->words);
    gpu->work.shift = direct_shift((const struct device_batch *)list->words, 1, false);
    assert_int_equal(pthread_create(&gpu->thread, NULL, gpu_run, gpu), 0);
}

void gpu_start(struct gpu *gpu, const struct signature *signature, uint32_t op_queue)
{
    const struct inbox_layout *layout = &gpu->node->layout;
    uint32_t rank = gpu->comm.table.rank;
    struct device_call call;
    for (int side = 0; side < SIDE_COUNT; side++)
        for (uint64_t i = 0;
             i < signature_blocks(signature, side, rank, layout->size) * signature->count; i++)
            gpu->buffers[side][i] = side == SIDE_INPUT ? input_at(rank, i) : -1;
    plan_device_call(&call, layout, signature);
    call.flags |= gpu->node->offers && call.offered_chunk ? CALL_OFFERS : 0;
    call.header[HEADER_OFFERS + SIDE_INPUT] = OFFER;
    call.header[HEADER_OFFERS + SIDE_OUTPUT] = OFFER | BUFFER_BYTES;
    if (op_queue != COLLECTIVE_OP_QUEUE && !op_queue_receives(op_queue))
        call.header[HEADER_EXTRA] = OFFER;
    call.input = (char *)gpu->buffers[SIDE_INPUT];
    call.output = (char *)gpu->buffers[SIDE_OUTPUT];
    CLEANUP(work_list_clear) struct work_list list;
    assert_true(work_list_init(&list, 1, 1, 0));
    work_list_open(&list,
                   (struct device_batch){.comm = &gpu->comm,
                                         .op_queue = (u16)op_queue,
                                         .peer = (u8)(op_queue ? op_queue_peer(op_queue) : rank)});
    work_list_add(
        &list, &(struct listed_call){&call, signature, .shapes = (struct shape[SIDE_COUNT]){{0}}});
    work_list_close(&list, layout, CHANNELS, gpu->node->offers);
    gpu_launch(gpu, &list);
}

void gpu_start_messages(struct gpu *gpu, uint32_t op_queue, uint32_t count, uint32_t blocks)
{
    struct signature signature = {1, .collective = COLLECTIVE_TRANSFER, .dtype = COLL_FLOAT32};
    CLEANUP(work_list_clear) struct work_list list;
    assert_true(work_list_init(&list, 1, count, 0));
    work_list_open(&list, (struct device_batch){.comm = &gpu->comm,
                                                .op_queue = (u16)op_queue,
                                                .peer = (u8)op_queue_peer(op_queue),
                                                .flags = BATCH_POISONS});
    for (uint32_t i = 0; i < count; i++) {
        struct device_call call;
        plan_device_call(&call, &gpu->node->layout, &signature);
        call.input = (char *)&gpu->buffers[SIDE_INPUT][i];
        call.output = (char *)&gpu->buffers[SIDE_OUTPUT][i];
        work_list_add(&list, &(struct listed_call){&call, &signature,
                                                   .shapes = (struct shape[SIDE_COUNT]){{0}}});
    }
    work_list_close(&list, &gpu->node->layout, blocks, false);
    assert_true(list.first->flags & BATCH_IS_SIMPLE);
    gpu_launch(gpu, &list);
}

void gpu_check_output(const struct gpu *gpu, const struct signature *signature)
{
    const struct collective_traits *traits = signature_traits(signature);
    uint32_t rank = gpu->comm.table.rank, size = gpu->node->layout.size;
    uint64_t count = signature->count, from = collective_block(traits, SIDE_INPUT, rank) * count;
    for (uint64_t i = 0; i < signature_blocks(signature, SIDE_OUTPUT, rank, size) * count; i++) {
        uint32_t sender = traits->per_rank[SIDE_OUTPUT] ? (uint32_t)(i / count) : ROOT;
        float expected = traits->reduces ? 0 : input_at(sender, from + i % count);
        for (sender = 0; traits->reduces && sender < size; sender++)
            expected += input_at(sender, from + i);
        if (gpu->buffers[SIDE_OUTPUT][i] != expected)
            fail_msg("%s on %u ranks: element %zu of rank %u", traits->name, size, (size_t)i, rank);
    }
}
