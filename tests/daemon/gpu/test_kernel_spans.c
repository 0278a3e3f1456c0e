/* Spans from a kernel log that is written by hand, by a clock that is far from the host's. */
#include "daemon/telemetry/kernel_spans.h"
#include "tests/support/unit.h"

#define GPU_CLOCK_LEAD (1000000 * SECOND)

static struct kernel_log kernel_log;
static struct queue_head heads[3];
static const struct shm shm = {
    .kernel_log = (char *)&kernel_log, .heads = heads, .members = 1, .size = 1};
static struct kernel_spans spans;
static struct span taken[KERNEL_RECORDS];
static uint64_t records, missed;

static int set_up(UNUSED void **state)
{
    memset(&kernel_log, 0, sizeof kernel_log);
    records = missed = 0;
    kernel_spans_init(&spans, &shm, 0);
    return 0;
}

static struct kernel_record *call_start(uint32_t op_queue, uint64_t host_time)
{
    struct kernel_progress *progress = &kernel_log.progress[op_queue];
    struct kernel_record *record = &kernel_log.records[records++ % KERNEL_RECORDS];
    progress->records = records;
    *record = (struct kernel_record){.seq = ++progress->started,
                                     .op_queue = op_queue,
                                     .number = records,
                                     .started = host_time + GPU_CLOCK_LEAD};
    return record;
}

static void call_end(struct kernel_record *record, uint32_t ran)
{
    record->ran = ran;
    kernel_log.progress[record->op_queue].finished = record->seq;
}

static size_t take(void)
{
    return kernel_spans_take(&spans, &shm, 0, taken, &missed);
}

static void the_freshest_record_sets_the_offset(UNUSED void **state)
{
    uint64_t before = clock_now();
    call_end(call_start(0, before - SECOND), 1000);
    call_end(call_start(0, before - 1000), 1000);
    call_end(call_start(1, before - 2 * SECOND), 1000);
    assert_int_equal(take(), 3);
    assert_in_range(taken[1].ended + spans.offset, before, clock_now());
    assert_int_equal(taken[1].timing.started - taken[0].timing.started, SECOND - 1000);
}

static void calls_are_taken_once_in_any_order(UNUSED void **state)
{
    struct kernel_record *slow = call_start(1, clock_now());
    call_end(call_start(0, clock_now()), 1);
    assert_int_equal(take(), 1);
    assert_int_equal(take(), 0);
    call_end(slow, 1);
    assert_int_equal(take(), 1);
    assert_int_equal(taken[0].record.op_queue, 1);
    assert_int_equal(take() + missed, 0);
}

static void overwritten_calls_are_counted(UNUSED void **state)
{
    call_start(1, clock_now());
    call_end(call_start(0, clock_now()), 1);
    assert_int_equal(take(), 1);
    for (int i = 0; i < KERNEL_RECORDS + 10; i++)
        call_end(call_start(0, clock_now()), 1);
    assert_int_equal(take(), KERNEL_RECORDS);
    assert_int_equal(missed, 1 + 10);
}

static void a_call_too_long_for_its_record_ends_when_it_is_seen(UNUSED void **state)
{
    struct kernel_record *slow = call_start(1, clock_now() - 10 * SECOND);
    call_end(call_start(0, clock_now()), 1);
    assert_int_equal(take(), 1);
    call_end(slow, UINT32_MAX);
    assert_int_equal(take(), 1);
    assert_true(taken[0].ended - taken[0].timing.started >= 10 * SECOND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_freshest_record_sets_the_offset, set_up),
        cmocka_unit_test_setup(calls_are_taken_once_in_any_order, set_up),
        cmocka_unit_test_setup(overwritten_calls_are_counted, set_up),
        cmocka_unit_test_setup(a_call_too_long_for_its_record_ends_when_it_is_seen, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
