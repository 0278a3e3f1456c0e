/* The order in which the chunks of several users and weights pass over one link. */
#include "tests/daemon/net/harness.h"

#define CHUNKS 24

struct job {
    struct end *ends[2];
    struct parcel *sends[CHUNKS], *receives[CHUNKS];
    size_t count, bytes;
};

/* Returns once the sender has every CTS that it needs. */
static void job_open(struct job *job, uint64_t id, struct net_sharer sharer, size_t count,
                     size_t bytes)
{
    *job = (struct job){.count = count, .bytes = bytes};
    for (uint32_t node = 0; node < 2; node++) {
        job->ends[node] = end_new(node);
        job->ends[node]->sharer = sharer;
        assert_int_equal(end_try_open(job->ends[node], id, 2, -1, &(struct error){0}), COLL_OK);
    }
    /* Posting sooner could make a second link, and each link has shares of its own. */
    for (uint32_t node = 0; node < 2; node++)
        poll_until(job->ends[node]->net_comm->comm_peers[!node].peer->usable);
    expect_delivered(send_to(job->ends[0], 1, CHUNKS, 0));
    expect_delivered(receive_from(job->ends[1], 0, CHUNKS, 0));
    for (size_t i = 0; i < count; i++)
        job->receives[i] = receive_from(job->ends[1], 0, i, bytes);
    poll_until(ops_listed(job->ends[bytes <= NET_EAGER_BYTES]) == count);
}

/* The progress thread finds all of them at once, the first job's first. */
static void jobs_send(struct job *jobs, size_t count)
{
    node_freeze(0);
    for (struct job *job = jobs; job < jobs + count; job++)
        for (size_t i = 0; i < job->count; i++)
            job->sends[i] = send_to(job->ends[0], 1, i, job->bytes);
    node_thaw(0);
}

static void job_await(const struct job *job)
{
    for (size_t i = 0; i < job->count; i++) {
        expect_delivered(job->sends[i]);
        expect_delivered(job->receives[i]);
    }
}

/* How many of the job's chunks had arrived when the other's last did. */
static size_t job_count_before(const struct job *job, const struct job *other)
{
    size_t count = 0;
    job_await(job);
    job_await(other);
    for (size_t i = 0; i < job->count; i++)
        count += job->receives[i]->done_order < other->receives[other->count - 1]->done_order;
    return count;
}

static void a_user_gains_nothing_by_more_communicators(UNUSED void **state)
{
    struct job jobs[4];
    for (uint32_t i = 0; i < 4; i++)
        job_open(&jobs[i], i + 1, (struct net_sharer){i / 3, i < 3 ? 100 : 1}, 8, LARGE);
    jobs_send(jobs, 4);
    size_t others = 0;
    for (size_t i = 0; i < 3; i++)
        others += job_count_before(&jobs[i], &jobs[3]);
    assert_in_range(others, 4, 12);
}

static void weights_divide_a_users_share(UNUSED void **state)
{
    struct job jobs[2];
    job_open(&jobs[0], 1, (struct net_sharer){7, 1}, CHUNKS, LARGE);
    job_open(&jobs[1], 2, (struct net_sharer){7, 3}, CHUNKS, LARGE);
    jobs_send(jobs, 2);
    assert_in_range(job_count_before(&jobs[0], &jobs[1]), CHUNKS / 3 - 2, CHUNKS / 3 + 2);
}

static void a_small_chunk_overtakes_another_users_eager_data(UNUSED void **state)
{
    struct job jobs[2];
    job_open(&jobs[0], 1, (struct net_sharer){1, 1}, CHUNKS, NET_EAGER_BYTES);
    job_open(&jobs[1], 2, (struct net_sharer){2, 1}, 1, 8);
    jobs_send(jobs, 2);
    assert_in_range(job_count_before(&jobs[0], &jobs[1]), 0, 1);
}

/* With the receiver frozen, most chunks still wait in their shares. */
static void waiting_chunks_outlast_a_close_and_a_cut(UNUSED void **state)
{
    struct job jobs[3];
    for (uint32_t i = 0; i < 3; i++)
        job_open(&jobs[i], i + 1, (struct net_sharer){i, 1}, 8, LARGE);
    node_freeze(1);
    jobs_send(jobs, 3);
    end_close(jobs[0].ends[0]);
    poll_until(jobs[0].sends[7]->done_count);
    assert_false(jobs[0].sends[7]->delivered);
    if (net_info(nets[0])->connected)
        node_cut(0, UINT32_MAX);
    node_thaw(1);
    job_await(&jobs[1]);
    job_await(&jobs[2]);
}

static void what_comes_unasked_is_charged(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    one->quota = 4 * NET_EAGER_BYTES;
    for (uint64_t label = 0; label < 16; label++) {
        send_to(zero, 1, label, NET_EAGER_BYTES);
        poll_until(ops_listed(one) == 1);
        expect_delivered(receive_from(one, 0, label, NET_EAGER_BYTES));
    }
    for (uint64_t label = 16; label < 20; label++)
        send_to(zero, 1, label, NET_EAGER_BYTES);
    poll_until(one->fault_count);
    assert_string_equal(one->fault.err.text, "was sent too much before it asked: over quota");
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        net_test(a_user_gains_nothing_by_more_communicators),
        net_test(weights_divide_a_users_share),
        net_test(a_small_chunk_overtakes_another_users_eager_data),
        net_test(waiting_chunks_outlast_a_close_and_a_cut),
        net_test(what_comes_unasked_is_charged),
    };
    return harness_run(tests, argv);
}
