/* Once a failed kernel has ended, no peer touches what it had offered. Rank 0 lends; rank 1
 * borrows. */
#include "proto/shm.h"
#include "tests/kernels/direct_node.h"
#include "tests/support/unit.h"

/* Many times what a kernel takes to notice its release. */
#define DOZE_US (30 * 1000)

static const enum collective collectives[] = {COLLECTIVE_ALLREDUCE, COLLECTIVE_ALLGATHER,
                                              COLLECTIVE_BROADCAST, COLLECTIVE_REDUCE_SCATTER,
                                              COLLECTIVE_TRANSFER};

static _Atomic bool stalls, is_borrowing;
static _Atomic unsigned late_uses;

static void use_note(struct gpu *own, struct gpu *other)
{
    if (own->comm.table.rank == 0)
        return;
    is_borrowing = true;
    while (stalls)
        usleep(100);
    late_uses += other->ended;
}

static struct node *pair_create(bool borrower_stalls)
{
    struct node *node = node_create(2);
    node->offers = true;
    node->before_using = use_note;
    stalls = borrower_stalls;
    is_borrowing = false;
    late_uses = 0;
    return node;
}

static void call_start(struct node *node, uint32_t rank, enum collective collective)
{
    struct signature signature = {MIB, .collective = collective, .dtype = COLL_FLOAT32,
                                  .root = collective == COLLECTIVE_BROADCAST ? ROOT : 0};
    gpu_start(&node->gpus[rank], &signature,
              collective == COLLECTIVE_TRANSFER ? op_queue_with(!rank, rank) : COLLECTIVE_OP_QUEUE);
}

static void gpu_release(struct gpu *gpu)
{
    __atomic_store_n(&gpu->log.streams_released, 1, __ATOMIC_SEQ_CST);
}

/* It waits for its own release, which may be long in coming. */
static void borrower_finish(struct node *node)
{
    usleep(DOZE_US);
    assert_false(node->gpus[1].ended);
    gpu_release(&node->gpus[1]);
    pthread_join(node->gpus[1].thread, NULL);
    assert_true(node->gpus[1].comm.table.failed);
    assert_int_equal(late_uses, 0);
    node_free(node);
}

/* Returns once rank 0 has been released, and rank 1 is stuck in its buffers. */
static struct node *borrower_stall(enum collective collective)
{
    struct node *node = pair_create(true);
    call_start(node, 0, collective);
    call_start(node, 1, collective);
    while (!is_borrowing)
        usleep(100);
    gpu_release(&node->gpus[0]);
    usleep(DOZE_US);
    assert_false(node->gpus[0].ended);
    return node;
}

static void a_late_kernel_touches_nothing(UNUSED void **state)
{
    for (size_t i = 0; i < ARRAY_SIZE(collectives); i++) {
        struct node *node = pair_create(false);
        gpu_release(&node->gpus[0]);
        call_start(node, 0, collectives[i]);
        pthread_join(node->gpus[0].thread, NULL);
        call_start(node, 1, collectives[i]);
        borrower_finish(node);
    }
}

static void a_borrower_is_waited_for(UNUSED void **state)
{
    for (size_t i = 0; i < ARRAY_SIZE(collectives); i++) {
        struct node *node = borrower_stall(collectives[i]);
        stalls = false;
        pthread_join(node->gpus[0].thread, NULL);
        gpu_release(&node->gpus[1]);
        pthread_join(node->gpus[1].thread, NULL);
        assert_int_equal(late_uses, 0);
        node_free(node);
    }
}

static void unless_its_process_exited_a_while_ago(UNUSED void **state)
{
    struct node *node = borrower_stall(COLLECTIVE_ALLREDUCE);
    uint64_t exited = clock_now();
    __atomic_store_n(&node->gpus[0].log.exited, 1U << 1, __ATOMIC_SEQ_CST);
    pthread_join(node->gpus[0].thread, NULL);
    assert_true(clock_now() - exited > SECOND);
    assert_true(node->gpus[0].comm.table.failed);
    stalls = false;
    gpu_release(&node->gpus[1]);
    pthread_join(node->gpus[1].thread, NULL);
    node_free(node);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_late_kernel_touches_nothing),
        cmocka_unit_test(a_borrower_is_waited_for),
        cmocka_unit_test(unless_its_process_exited_a_while_ago),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
