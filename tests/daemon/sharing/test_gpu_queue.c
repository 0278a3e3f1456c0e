/* How much of a stream one user may fill. */
#include "daemon/core/quota.h"
#include "daemon/device/gpu_queue.h"
#include "tests/support/unit.h"

#define WINDOW (32 * MIB)

static struct gpu_queue queue;
static struct account greedy, modest;
static struct device_user calls[] = {{.account = &greedy}, {.account = &greedy}};

/* Each of the greedy user's calls in turn. Returns how much work was admitted. */
static uint32_t queue_fill(uint64_t bytes)
{
    queue.started = queue.reported = UINT32_MAX - 1;
    for (; gpu_queue_admits(&queue, &greedy, WINDOW); queue.started++)
        queue.entries[queue.started % QUEUE_DEPTH] =
            (struct pending_work){&calls[queue.started % 2], NULL, bytes};
    return queue.started - queue.reported;
}

static void a_user_has_a_window(UNUSED void **state)
{
    static const uint64_t cases[][2] = {{KIB, 64}, {MIB, 32}, {5 * MIB, 7}, {1024 * MIB, 2}};
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_int_equal(queue_fill(cases[i][0]), cases[i][1]);
        assert_true(gpu_queue_admits(&queue, &modest, WINDOW));
        queue.reported++;
        assert_true(gpu_queue_admits(&queue, &greedy, WINDOW));
    }
}

static void a_full_queue_admits_nobody(UNUSED void **state)
{
    for (size_t i = 0; i < QUEUE_DEPTH; i++)
        queue.entries[i].user = calls;
    queue.started = queue.reported + QUEUE_DEPTH;
    assert_false(gpu_queue_admits(&queue, &modest, WINDOW));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_user_has_a_window),
        cmocka_unit_test(a_full_queue_admits_nobody),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
