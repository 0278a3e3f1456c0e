/* The diagnosis, on made-up facts. Each process is alone on a node that bears its pid. */
#include "cli/ctl/doctor/diagnosis.h"
#include "cli/ctl/doctor/finding.h"
#include "proto/limits.h"
#include "tests/support/unit.h"

static json_t *before, *now, *result;

static int facts_init(void **state UNUSED)
{
    now = json_pack("{s:s, s:[], s:[], s:[]}", "node", "here", "charts", "joins", "silent");
    return !now;
}

static int facts_clear(void **state UNUSED)
{
    json_decref(before);
    json_decref(now);
    json_decref(result);
    before = now = result = NULL;
    return 0;
}

/* Returns the entry of a rank that has finished so many collectives. */
static json_t *rank_add(const char *name, int size, int rank, int pid, int seq)
{
    json_t *entry = json_pack("{s:i, s:i, s:s, s:i, s:[], s:[{s:s, s:i}]}", "rank", rank, "pid",
                              pid, "process", "running", "turn", seq, "pending", "calls",
                              "collective", "barrier", "number", seq);
    json_t *node = json_sprintf("n%d", pid);
    json_array_append_new(json_object_get(now, "charts"),
                          json_pack("{s:s, s:s, s:i, s:O, s:o, s:[o]}", "name", name, "id", name,
                                    "size", size, "node", node, "daemon", node, "ranks", entry));
    return entry;
}

static void set(json_t *entry, const char *key, json_int_t value)
{
    json_object_set_new(entry, key, json_integer(value));
}

static json_t *pend(json_t *entry, const char *name, int seq, int peer)
{
    json_t *call = json_pack("{s:s, s:i, s:i}", "collective", name, "number", seq, "turn", seq);
    set(peer < 0 ? entry : call, peer < 0 ? "turn" : "peer", peer < 0 ? seq : peer);
    json_array_append_new(json_object_get(entry, "pending"), call);
    return entry;
}

static json_t *in_allreduce(json_t *entry)
{
    return pend(entry, "allreduce", (int)count_at(entry, "turn") + 1, -1);
}

static void look(void)
{
    before = json_deep_copy(now);
}

/* Checks the kinds of all findings, in order and joined by spaces. */
static void expect_kinds(const char *kinds)
{
    json_decref(result);
    result = diagnose(before ? before : now, now);
    char found[SENTENCE_SIZE] = "";
    size_t i;
    const json_t *finding;
    json_array_foreach(json_object_get(result, "findings"), i, finding)
        say(found, "%s%s", i ? " " : "", text_at(finding, "kind"));
    assert_string_equal(found, kinds);
}

static const json_t *finding_at(size_t index)
{
    return json_array_get(json_object_get(result, "findings"), index);
}

static void expect_detail(size_t index, size_t line, const char *part)
{
    const json_t *detail = json_array_get(json_object_get(finding_at(index), "details"), line);
    assert_non_null(detail);
    assert_contains(json_string_value(detail), part);
}

static void absent_rank_is_named(void **state UNUSED)
{
    for (int rank = 0; rank < 3; rank++)
        in_allreduce(rank_add("train", 4, rank, 10 + rank, 11));
    rank_add("train", 4, 3, 13, 11);
    expect_kinds("waiting");
    assert_string_equal(text_at(finding_at(0), "text"),
                        "ranks 0-2 wait in allreduce #12 on \"train\" for rank 3");
    expect_detail(0, 0, "rank 3 (node n13, pid 13) is busy");
    expect_detail(0, 0, "barrier #11");
}

static void passing_wait_is_no_finding(void **state UNUSED)
{
    json_t *first = in_allreduce(rank_add("train", 2, 0, 10, 1));
    rank_add("train", 2, 1, 11, 1);
    look();
    json_array_clear(json_object_get(first, "pending"));
    in_allreduce(first);
    expect_kinds("");
}

static void rank_stopped_within_the_call_is_blamed(void **state UNUSED)
{
    in_allreduce(rank_add("train", 2, 0, 10, 1));
    json_t *second = in_allreduce(rank_add("train", 2, 1, 11, 1));
    expect_kinds("waiting");
    expect_detail(0, 0, "all ranks have arrived");
    json_object_set_new(second, "process", json_string("stopped"));
    expect_kinds("stopped waiting");
    expect_detail(0, 0, "kill -CONT 11");
    assert_contains(text_at(finding_at(1), "text"), "rank 0 waits");
    expect_detail(1, 0, "rank 1 (node n11, pid 11) is stopped");
}

/* Process i is rank 0 of communicator i, where it waits, and rank 1 of the one before. */
static void chain_add(int length, bool closed)
{
    for (int i = 0; i < length; i++) {
        char name[16];
        snprintf(name, sizeof name, "c%d", i);
        in_allreduce(rank_add(name, 2, 0, 10 + i, 0));
        rank_add(name, 2, 1, 10 + (closed ? (i + 1) % length : i + 1), 0);
    }
}

static void cycle_between_communicators(void **state UNUSED)
{
    chain_add(3, true);
    expect_kinds("cycle waiting waiting waiting");
    assert_contains(text_at(finding_at(0), "text"), "3 calls between communicators");
    expect_detail(
        0, 0, "on \"c0\" waits for rank 1 (node n11, pid 11), which is in allreduce #1 on \"c1\"");
    expect_detail(
        0, 2, "on \"c2\" waits for rank 1 (node n10, pid 10), which is in allreduce #1 on \"c0\"");
}

static void chain_is_no_cycle(void **state UNUSED)
{
    chain_add(3, false);
    expect_kinds("waiting waiting waiting");
    expect_detail(0, 0, "itself waits in allreduce #1 on \"c1\"");
    expect_detail(2, 0, "is busy");
}

static void equal_pids_on_two_nodes_are_two_processes(void **state UNUSED)
{
    chain_add(2, true);
    json_object_set_new(json_array_get(json_object_get(now, "charts"), 3), "daemon",
                        json_string("another"));
    expect_kinds("waiting waiting");
}

static void sends_that_wait_for_each_other(void **state UNUSED)
{
    pend(rank_add("pipe", 2, 0, 10, 0), "send", 1, 1);
    json_t *second = pend(rank_add("pipe", 2, 1, 11, 0), "send", 1, 0);
    expect_kinds("cycle waiting waiting");
    assert_contains(text_at(finding_at(1), "text"), "send #1 to rank 1");
    pend(second, "recv", 1, 0);
    expect_kinds("waiting waiting waiting");
}

static void ring_of_the_most_ranks(void **state UNUSED)
{
    for (int rank = 0; rank < MAX_RANKS; rank++)
        pend(rank_add("ring", MAX_RANKS, rank, 1 + rank, 0), "send", 1, (rank + 1) % MAX_RANKS);
    result = diagnose(now, now);
    assert_contains(text_at(finding_at(0), "text"), "a cycle of 16384 calls");
    assert_string_equal(text_at(finding_at(1), "kind"), "waiting");
}

static void shares_expect(const int shares[4], int collectives, const char *kinds)
{
    json_t *entries[4];
    facts_clear(NULL);
    facts_init(NULL);
    for (int rank = 0; rank < 4; rank++)
        entries[rank] = rank_add("train", 4, rank, 10 + rank, 5);
    look();
    for (int rank = 0; rank < 4; rank++) {
        set(entries[rank], "turn", 5 + collectives);
        set(entries[rank], "samples", 100);
        set(entries[rank], "samples_in_call", shares[rank]);
    }
    expect_kinds(kinds);
}

static void straggler_waits_least(void **state UNUSED)
{
    shares_expect((int[]){80, 75, 2, 85}, 20, "straggler");
    assert_contains(text_at(finding_at(0), "text"), "rank 2 of \"train\" is always last");
    expect_detail(0, 0, "2% of the time in them, and a typical rank 80%");
    shares_expect((int[]){80, 75, 2, 85}, 2, "");
    shares_expect((int[]){95, 90, 60, 99}, 20, "");
    shares_expect((int[]){10, 12, 1, 9}, 20, "");
    shares_expect((int[]){5, 90, 6, 4}, 20, ""); /* One is early, but nobody is always last. */
}

static void silent_node_is_suspected(void **state UNUSED)
{
    in_allreduce(rank_add("train", 2, 0, 10, 1));
    json_array_append_new(json_object_get(now, "silent"),
                          json_pack("{s:s, s:s, s:[i]}", "id", "train", "node", "b", "ranks", 1));
    expect_kinds("silent waiting");
    assert_contains(text_at(finding_at(0), "text"), "node b, with rank 1");
    expect_detail(1, 0, "not reached");
}

static void failure_replaces_the_waits(void **state UNUSED)
{
    in_allreduce(rank_add("train", 2, 0, 10, 1));
    rank_add("train", 2, 1, 11, 1);
    json_object_set_new(json_array_get(json_object_get(now, "charts"), 1), "error",
                        json_string("why"));
    expect_kinds("failed");
    expect_detail(0, 0, "why");
}

static void nonsense_is_passed_over(void **state UNUSED)
{
    pend(rank_add("train", 2, 0, 10, 0), "recv", 1, 2);
    in_allreduce(rank_add("train", 2, 2, 11, 0));
    in_allreduce(rank_add("train", 9, -1, 12, 0));
    json_array_append_new(json_object_get(now, "charts"), json_integer(1));
    expect_kinds("waiting");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, facts_init, facts_clear)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(absent_rank_is_named),
        TEST(passing_wait_is_no_finding),
        TEST(rank_stopped_within_the_call_is_blamed),
        TEST(cycle_between_communicators),
        TEST(chain_is_no_cycle),
        TEST(equal_pids_on_two_nodes_are_two_processes),
        TEST(sends_that_wait_for_each_other),
        TEST(ring_of_the_most_ranks),
        TEST(straggler_waits_least),
        TEST(silent_node_is_suspected),
        TEST(failure_replaces_the_waits),
        TEST(nonsense_is_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
