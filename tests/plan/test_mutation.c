/* The simulator can fail: each spoilt plan gets its verdict, under every schedule that is tried. */
#include "tests/plan/expect.h"

#define SCHEDULES 24

#define CALL(which, ranks, elements)                                                               \
    .collective = COLLECTIVE_##which, .size = (ranks), .count = (elements), .chunk = 256,          \
    .dtype = COLL_FLOAT16
#define DIRECT(how, shown) .subject = SUBJECT_DIRECT, .algorithm = (how), .access = (shown)
#define RANKS(kind)                                                                                \
    .layout = LAYOUT_BLOCKS, .per_node = 2, .actors = NODE_##kind##_RANK, .shards = 2

static const struct scenario one_node = {CALL(ALLREDUCE, 3, 200)};
static const struct scenario staged = {CALL(ALLREDUCE, 3, 9000), .staged = SHARE_ALL};
static const struct scenario one_gpu = {CALL(ALLREDUCE, 3, 200), .devices = DEVICES_ONE_GPU};
static const struct scenario crowded = {CALL(ALLREDUCE, 33, 200), .devices = DEVICES_ONE_GPU};
static const struct scenario gpu_each = {CALL(ALLREDUCE, 3, 200), .devices = DEVICES_GPU_EACH};
static const struct scenario gpu_nodes = {CALL(ALLREDUCE, 2, 200), .layout = LAYOUT_ONE_EACH,
                                          .devices = DEVICES_ONE_GPU, .op = COLL_PREMUL_SUM};
static const struct scenario two_nodes = {CALL(ALLREDUCE, 2, 200), .layout = LAYOUT_ONE_EACH};
static const struct scenario three_nodes = {CALL(ALLREDUCE, 3, 200), .layout = LAYOUT_ONE_EACH};
static const struct scenario four_nodes = {CALL(ALLREDUCE, 4, 200), .layout = LAYOUT_ONE_EACH};
static const struct scenario parts = {CALL(ALLREDUCE, 2, 256), .layout = LAYOUT_ONE_EACH,
                                      .algorithm = NODE_SCALABLE};
static const struct scenario short_parts = {CALL(ALLREDUCE, 2, 200), .layout = LAYOUT_ONE_EACH,
                                            .algorithm = NODE_SCALABLE};
static const struct scenario average = {CALL(ALLREDUCE, 4, 200), .layout = LAYOUT_BLOCKS,
                                        .per_node = 2, .op = COLL_AVG, .narrow_partials = true};
static const struct scenario scaled = {CALL(ALLREDUCE, 4, 200), .layout = LAYOUT_BLOCKS,
                                       .per_node = 2, .op = COLL_PREMUL_SUM,
                                       .narrow_partials = true};
static const struct scenario wide = {CALL(ALLREDUCE, 4, 200), .layout = LAYOUT_BLOCKS,
                                     .per_node = 2};
static const struct scenario alltoall = {CALL(ALLTOALL, 2, 200), .layout = LAYOUT_ONE_EACH,
                                         .algorithm = NODE_DIRECT};
static const struct scenario gpu_root = {CALL(BROADCAST, 2, 200), .layout = LAYOUT_ONE_EACH,
                                         .devices = DEVICES_ONE_GPU};
static const struct scenario host_ranks = {CALL(ALLREDUCE, 4, 200), RANKS(HOST)};
static const struct scenario gpu_ranks = {CALL(ALLREDUCE, 4, 200), RANKS(GPU)};
static const struct scenario swaps = {CALL(ALLTOALL, 4, 200), RANKS(GPU), .algorithm = NODE_DIRECT,
                                      .in_place = SHARE_ALL};
static const struct scenario bundles = {CALL(ALLTOALL, 4, 200), RANKS(HOST),
                                        .algorithm = NODE_SCALABLE};
static const struct scenario root = {CALL(BROADCAST, 4, 200), RANKS(HOST), .in_place = SHARE_ALL};
static const struct scenario barrier = {CALL(BARRIER, 4, 0), .layout = LAYOUT_ONE_EACH};
static const struct scenario ranks_barrier = {CALL(BARRIER, 4, 0), RANKS(HOST)};
/* Each half of the nodes waits for a root in the other. */
static const struct scenario other_root = {CALL(SCATTER, 4, 200), .layout = LAYOUT_ONE_EACH};
static const struct scenario two_roots = {CALL(SCATTER, 4, 200), .layout = LAYOUT_ONE_EACH,
                                          .root = 2, .dissent = &other_root, .dissenters = 0xc};
static const struct scenario rings = {CALL(BROADCAST, 2, 2000), DIRECT(DIRECT_PULL, ACCESS_RINGS)};
static const struct scenario push = {CALL(ALLREDUCE, 2, 2000), DIRECT(DIRECT_PUSH, ACCESS_RINGS)};
static const struct scenario shared = {CALL(BROADCAST, 2, 200), DIRECT(DIRECT_PULL, ACCESS_SHARED)};
static const struct scenario pull = {CALL(REDUCE_SCATTER, 2, 200),
                                     DIRECT(DIRECT_PULL, ACCESS_RINGS)};

#define ON(role, index, kind, nth, change, value)                                                  \
    {ROLE_##role, index, STEP_##kind, nth, CHANGE_##change, value}
#define GETS(verdict) (1U << VERDICT_##verdict)
/* Where a wait is missing, the schedule decides which symptom shows first. */
#define UNORDERED (GETS(RACE) | GETS(UNWRITTEN) | GETS(MISPLACED) | GETS(OUTLIVED))

static const struct trial {
    const char *name;
    const struct scenario *scenario;
    struct mutation mutation;
    unsigned verdicts; /* a bit for each that is acceptable */
} trials[] = {
    {"swap two ranks", &one_node, ON(DAEMON, 0, REDUCE, 0, SWAP_INPUTS, 0), GETS(ORDER)},
    {"swap two nodes", &four_nodes, ON(DAEMON, 2, REDUCE, 0, SWAP_INPUTS, 0), GETS(ORDER)},
    {"swap two rings", &pull, ON(RANK, 1, REDUCE, 0, SWAP_INPUTS, 0), GETS(ORDER)},
    {"count a rank twice", &one_node, ON(DAEMON, 0, REDUCE, 0, REPEAT_INPUT, 0),
     GETS(CONTRIBUTIONS)},
    {"leave a rank out", &one_node, ON(DAEMON, 0, REDUCE, 0, DROP_INPUT, 0), GETS(CONTRIBUTIONS)},
    {"divide twice", &average, ON(DAEMON, 0, REDUCE, 1, FLAGS, 0), GETS(ARITHMETIC)},
    {"never scale", &scaled, ON(DAEMON, 0, REDUCE, 0, FLAGS, STEP_FROM_PARTIALS | STEP_TO_PARTIAL),
     GETS(ARITHMETIC)},
    {"read wide partials as narrow", &wide, ON(DAEMON, 0, REDUCE, 1, FLAGS, 0), GETS(WIDTH)},
    {"send half a wide partial", &wide, ON(DAEMON, 0, SEND, 0, FLAGS, STEP_CHECKS),
     GETS(UNMATCHED)},
    {"send the wrong part", &parts, ON(DAEMON, 0, COPY, 0, INPUT_PART, 0), GETS(MISPLACED)},
    {"read past the end", &short_parts, ON(DAEMON, 1, COPY, 0, INPUT_PART, 1), GETS(BOUNDS)},
    {"drop a send", &four_nodes, ON(DAEMON, 1, SEND, 1, DROP, 0), GETS(UNMATCHED)},
    {"drop a receive", &alltoall, ON(DAEMON, 1, RECEIVE, 1, DROP, 0),
     GETS(UNMATCHED) | GETS(UNWRITTEN)},
    {"change a tag", &two_nodes, ON(DAEMON, 0, SEND, 0, TAG, 99), GETS(UNMATCHED)},
    {"send twice", &two_nodes, ON(DAEMON, 0, SEND, 0, REPEAT, 0), GETS(LABEL)},
    {"drop a copy to scratch", &gpu_each, ON(DAEMON, 0, COPY, 1, DROP, 0), GETS(UNWRITTEN)},
    {"drop a local block", &alltoall, ON(DAEMON, 0, COPY, 0, DROP, 0), GETS(UNWRITTEN)},
    {"write an input", &one_node, ON(DAEMON, 0, REDUCE, 0, OUTPUT_BUFFER, BUFFER_SHOWN_INPUT),
     GETS(FORBIDDEN_WRITE)},
    {"deliver to the wrong block", &alltoall, ON(DAEMON, 0, COPY, 2, OUTPUT_BLOCK, 0),
     GETS(CONTRIBUTIONS)},
    {"reduce a stage early", &gpu_each, ON(DAEMON, 0, REDUCE, 0, STAGE, 1), GETS(RACE)},
    {"overwrite what is being sent", &parts, ON(DAEMON, 0, REDUCE, 0, OUTPUT_BLOCK, 2), GETS(RACE)},
    {"send only after the answer", &three_nodes, ON(DAEMON, 1, SEND, 0, STAGE, 4), GETS(DEADLOCK)},
    {"count on buffered sends", &alltoall, ON(DAEMON, EVERY_ACTOR, RECEIVE, 0, STAGE, 6),
     GETS(DEADLOCK)},
    {"be due before starting", &two_nodes, ON(DAEMON, 0, SEND, 0, DUE, 0), GETS(MALFORMED)},
    {"name scratch that is not there", &two_nodes, ON(DAEMON, 0, RECEIVE, 0, OUTPUT_BLOCK, 2),
     GETS(MALFORMED)},
    {"drop the daemon's wait", &staged, ON(DAEMON, 0, WAIT, 0, DROP, 0), UNORDERED},
    {"drop a stager's wait", &staged, ON(STAGER, 1, WAIT, 0, DROP, 0), UNORDERED},
    {"drop a stager's signal", &staged, ON(STAGER, 1, SIGNAL, 0, DROP, 0), GETS(DEADLOCK)},
    {"signal too early", &staged, ON(DAEMON, 0, SIGNAL, 0, STAGE, 0), UNORDERED},
    {"reach past the rings", &staged, ON(DAEMON, 0, REDUCE, 0, INPUT_BUFFER, BUFFER_INPUT),
     GETS(UNREACHABLE)},
    {"run a GPU's kernel on the CPU", &one_gpu, ON(DAEMON, 0, REDUCE, 0, DEVICE, PLAN_HOST),
     GETS(UNREACHABLE)},
    {"run it on another GPU", &one_gpu, ON(DAEMON, 0, REDUCE, 0, DEVICE, 0), GETS(UNREACHABLE)},
    {"give a GPU pageable memory", &one_node, ON(DAEMON, 0, REDUCE, 0, DEVICE, 0),
     GETS(UNREACHABLE)},
    {"send GPU memory", &gpu_root, ON(DAEMON, 0, SEND, 1, INPUT_BUFFER, BUFFER_SHOWN_INPUT),
     GETS(UNREACHABLE)},
    {"run a kernel beside a lone rank", &gpu_nodes, ON(DAEMON, 0, REDUCE, 0, DEVICE, 1),
     GETS(KERNEL)},
    {"give a kernel 33 inputs", &crowded, ON(DAEMON, 0, REDUCE, 0, DEVICE, 1), GETS(KERNEL)},
    {"push before the peer has arrived", &gpu_ranks, ON(RANK, 0, WAIT, 0, DROP, 0), GETS(RACE)},
    {"show before the peer has arrived", &host_ranks, ON(RANK, 0, WAIT, 0, DROP, 0), GETS(RACE)},
    {"sum before the inputs are shown", &host_ranks, ON(RANK, 0, WAIT, 1, DROP, 0), UNORDERED},
    {"collect before the result is there", &gpu_ranks, ON(RANK, 0, WAIT, 2, DROP, 0), UNORDERED},
    {"skip a meeting", &gpu_ranks, ON(RANK, 1, SIGNAL, 2, DROP, 0), GETS(DEADLOCK)},
    {"send in the stage of the sum", &gpu_ranks, ON(RANK, 0, REDUCE, 0, STAGE, 5), UNORDERED},
    {"read a peer's input", &host_ranks, ON(RANK, 0, COPY, 0, INPUT_MEMBER, 1), GETS(UNREACHABLE)},
    {"write a peer's output", &gpu_ranks, ON(RANK, 0, COPY, 1, OUTPUT_MEMBER, 1),
     GETS(UNREACHABLE)},
    {"write a host peer's scratch", &host_ranks, ON(RANK, 0, COPY, 0, OUTPUT_MEMBER, 1),
     GETS(UNREACHABLE)},
    {"read a GPU peer's inbox", &gpu_ranks, ON(RANK, 0, COPY, 1, INPUT_MEMBER, 1),
     GETS(UNREACHABLE)},
    {"send from the inbox", &gpu_ranks, ON(RANK, 0, SEND, 0, INPUT_BUFFER, BUFFER_INBOX),
     GETS(UNREACHABLE)},
    {"read a block after its swap", &swaps, ON(RANK, 0, COPY, 0, STAGE, 6), UNORDERED},
    {"unpack a bundle wrongly", &bundles, ON(RANK, 0, COPY, 5, INPUT_BLOCK, 6),
     GETS(CONTRIBUTIONS)},
    {"write the root's input", &root, ON(RANK, 0, COPY, 3, INPUT_PART, 0), GETS(FORBIDDEN_WRITE)},
    {"pass the check on too soon", &barrier, ON(DAEMON, 0, SEND, 1, STAGE, 2), GETS(EARLY)},
    {"leave before the check is through", &ranks_barrier, ON(RANK, 1, WAIT, 2, DROP, 0),
     GETS(EARLY)},
    {"send no probe", &two_roots, ON(DAEMON, 2, SEND, 0, DROP, 0), GETS(DEADLOCK)},
    {"read a peer's private input", &pull, ON(RANK, 1, REDUCE, 0, INPUT_BUFFER, BUFFER_INPUT),
     GETS(UNREACHABLE)},
    {"drop the wait for filled rings", &push, ON(RANK, 0, WAIT, 0, DROP, 0), UNORDERED},
    {"drop the wait for reduced parts", &push, ON(RANK, 0, WAIT, 1, DROP, 0), UNORDERED},
    {"let a ring lap its reader", &rings, ON(RANK, 0, WAIT, 0, LAG, RING_SLOTS), UNORDERED},
    {"return while a peer reads", &shared, ON(RANK, 0, WAIT, 0, DROP, 0), GETS(OUTLIVED)},
    {"wait for the wrong counter", &push, ON(RANK, 0, WAIT, 0, TAG, COUNTER_DONE), GETS(DEADLOCK)},
};

static void trial_is_caught(void **state)
{
    const struct trial *trial = *state;
    for (uint64_t seed = 0; seed < SCHEDULES; seed++) {
        struct scenario scenario = *trial->scenario;
        struct outcome outcome;
        scenario.seed = seed;
        simulate(&scenario, &outcome);
        expect_outcome(&scenario, &outcome, scenario.dissent ? VERDICT_MISMATCH : VERDICT_CORRECT);

        scenario.mutation = &trial->mutation;
        simulate(&scenario, &outcome);
        assert_true(outcome.tallies[TALLY_MUTATIONS]);
        if (!(trial->verdicts >> outcome.verdict & 1))
            expect_outcome(&scenario, &outcome, __builtin_ctz(trial->verdicts));
    }
}

int main(void)
{
    struct CMUnitTest tests[ARRAY_SIZE(trials)];
    for (size_t i = 0; i < ARRAY_SIZE(trials); i++)
        tests[i] = (struct CMUnitTest){.name = trials[i].name,
                                       .test_func = trial_is_caught,
                                       .initial_state = (void *)&trials[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
