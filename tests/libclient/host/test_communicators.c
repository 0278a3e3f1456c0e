/* Ways to form and use communicators: splits, threads, tokens, and ranks that end early. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <stdio.h>

#define THREADS 3

static void team_exercise(struct team *team, size_t steps)
{
    CHECK(coll_comm_rank(team->comm) == team->rank && coll_comm_size(team->comm) == team->size);
    trial_run(team, &(struct recipe){ALLREDUCE, COLL_BFLOAT16, .count = 3000});
    trial_run(team, &(struct recipe){ALLGATHER, COLL_INT32, .count = 10});
    sweep_random(team, &host_palette, steps, 100 * KIB);
}

/* Splits, and works out from all ranks' colours and keys what the part must be. */
static struct team team_split(struct team *team, const int *colors, const int *keys)
{
    int color = colors[team->rank];
    struct team part = *team;
    check_case("splitting with colour %d and key %d", color, keys[team->rank]);
    CHECK_OK(coll_comm_split(team->comm, color, keys[team->rank], NULL, &part.comm));
    CHECK((part.comm == NULL) == (color == COLL_NO_COLOR));
    part.common = hash_mix(random_next(&team->common), (uint64_t)color + 2);
    part.size = 0;
    for (int rank = 0; rank < team->size; rank++) {
        if (colors[rank] != color)
            continue;
        int place = 0;
        for (int other = 0; other < team->size; other++)
            place += colors[other] == color &&
                     (keys[other] < keys[rank] || (keys[other] == keys[rank] && other < rank));
        part.nodes[place] = team->nodes[rank];
        part.rank = rank == team->rank ? place : part.rank;
        part.size++;
    }
    return part;
}

static struct team team_split_randomly(struct team *team)
{
    int colors[MAX_TEAM] = {0};
    int keys[MAX_TEAM] = {0};
    for (int rank = 0; rank < team->size; rank++) {
        uint64_t choice = random_below(&team->common, 7);
        colors[rank] = choice == 6 ? COLL_NO_COLOR : (int)(choice % 2) * 1000;
        keys[rank] = (int)random_below(&team->common, 4) - 2;
    }
    return team_split(team, colors, keys);
}

static void test_split(struct team *team)
{
    for (int turn = 0; turn < 4; turn++) {
        struct team part = team_split_randomly(team);
        if (part.comm) {
            team_exercise(&part, 3);
            struct team piece = team_split_randomly(&part);
            team_leave(&part);
            if (piece.comm)
                team_exercise(&piece, 1);
            team_leave(&piece);
        }
        team_exercise(team, 0);
    }
}

/* The expected bits depend on the flag, so they show whether it was inherited. */
static void test_split_inherits_and_outlives(struct team *team)
{
    static const int same[MAX_TEAM] = {0};
    static const int reversed[MAX_TEAM] = {0, -1, -2, -3, -4, -5, -6, -7};
    CHECK_OK(team_join(team, "narrow", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    struct team part = team_split(team, same, reversed);
    team_leave(team);
    team_exercise(&part, 3);
    team_leave(&part);
}

static void test_flags_differ(struct team *team)
{
    static const char advice[] = "give all the same flags and COLL_ORDER";
    char name[TEAM_NAME_SIZE];
    coll_comm *comm;
    coll_comm_options options = {.size = sizeof options, .flags = team->rank ? COLL_ORDER_ANY : 0};
    CHECK_FAILS(team_join(team, "flags", &options), COLL_ERR_MISMATCH, advice);

    check_case("a spare");
    team_name(name, "spares");
    if (team->rank) {
        CHECK_FAILS(coll_comm_join_spare(team->client, name, &options, &comm), COLL_ERR_MISMATCH,
                    advice);
        CHECK_OK(coll_comm_join_spare(team->client, name, NULL, &comm));
    } else {
        struct team alone = {team->client, .size = 1};
        CHECK_OK(team_join(&alone, "alone", NULL));
        CHECK_OK(coll_comm_grow(alone.comm, name, 1, NULL, &comm));
        team_leave(&alone);
    }
    CHECK_OK(coll_comm_leave(comm));
}

static void threads_run(void *(*run)(void *), struct team teams[THREADS])
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run, &teams[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void *thread_exercise(void *team)
{
    team_exercise(team, 25);
    team_leave(team);
    return NULL;
}

static void test_communicators_on_threads(struct team *team)
{
    struct team teams[THREADS];
    for (int i = 0; i < THREADS; i++)
        teams[i] = team_another(team, (char[]){(char)('x' + i), '\0'}, NULL);
    threads_run(thread_exercise, teams);
}

/* Each process holds ranks p, p + size and so on, all through one client. */
static void ranks_make(const struct team *team, struct team ranks[THREADS])
{
    for (int i = 0; i < THREADS; i++) {
        ranks[i] = *team;
        ranks[i].rank = team->rank + i * team->size;
        ranks[i].size = THREADS * team->size;
        ranks[i].own = hash_mix(team->own, (uint64_t)i);
        for (int rank = 0; rank < ranks[i].size; rank++)
            ranks[i].nodes[rank] = team->nodes[rank % team->size];
    }
}

static void *thread_join(void *team)
{
    CHECK_OK(team_join(team, "threads", NULL));
    return NULL;
}

static void test_ranks_on_threads(struct team *team)
{
    struct team ranks[THREADS];
    ranks_make(team, ranks);
    threads_run(thread_join, ranks);
    threads_run(thread_exercise, ranks);
}

static void test_ranks_in_one_group(struct team *team)
{
    struct team ranks[THREADS];
    ranks_make(team, ranks);
    threads_run(thread_join, ranks);
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(THREADS);
    for (int turn = 0; turn < 30; turn++) {
        for (int i = 0; i < THREADS; i++) {
            struct recipe recipe = recipe_any(&ranks[i], &host_palette, 300 * KIB);
            trial_prepare(&trials[i], &ranks[i], &recipe);
        }
        trials_run(trials, THREADS, true);
    }
    for (int i = 0; i < THREADS; i++)
        team_leave(&ranks[i]);
}

/* Two jobs of two ranks each have one name. One finds its token in the environment. */
static void test_tokens_keep_jobs_apart(struct team *team)
{
    int job = team->rank % 2;
    struct team pair = {team->client, .rank = team->rank / 2, .size = 2,
                        .nodes = {team->nodes[job], team->nodes[job + 2]},
                        .common = team->common + (uint64_t)job};
    setenv("COLL_TOKEN", "first", 1);
    CHECK_OK(team_join(&pair, "job", &(coll_comm_options){.token = job ? "second" : NULL}));
    team_exercise(&pair, 3);
    team_leave(&pair);
}

static void test_name_is_free_again(struct team *team)
{
    for (int turn = 0; turn < 20; turn++) {
        CHECK_OK(team_join(team, "again", NULL));
        trial_run(team, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 10});
        team_leave(team);
    }
}

static void test_socket_from_the_environment(struct team *team)
{
    struct team other = *team;
    setenv("COLLD_SOCKET", team_daemon(team)->socket, 1);
    CHECK_OK(coll_connect(NULL, &other.client));
    CHECK_OK(team_join(&other, "found", NULL));
    team_exercise(&other, 0);
    coll_disconnect(other.client);
}

/* Rooted operations let some ranks finish long before others. */
static struct recipe last_recipe(struct team *team, bool transfers)
{
    static const enum operation choices[] = {ALLREDUCE, BROADCAST, REDUCE, GATHER, SCATTER, SHIFT};
    static const size_t sizes[] = {16, 12 * KIB, 3 * MIB};
    return recipe_random(team, &host_palette,
                         choices[random_below(&team->common, ARRAY_SIZE(choices) - !transfers)],
                         sizes[random_below(&team->common, ARRAY_SIZE(sizes))]);
}

/* Odd ranks go the moment their call returns; even ones stay to check it. */
static void test_leave_after_last_call(struct team *team)
{
    for (int turn = 0; turn < 12; turn++) {
        char label[16];
        snprintf(label, sizeof label, "turn%d", turn);
        struct team brief = *team;
        CHECK_OK(coll_connect(team_daemon(team)->socket, &brief.client));
        CHECK_OK(team_join(&brief, label, NULL));
        struct recipe recipe = last_recipe(&brief, true);
        struct trial trial;
        trial_prepare(&trial, &brief, &recipe);
        CHECK_OK(trial_start(&trial));
        CHECK_OK(trial_wait(&trial));
        if (team->rank % 2)
            team_leave(&brief);
        trial_check(&trial);
        trial_release(&trial);
        coll_disconnect(brief.client);
        team->common = brief.common;
    }
}

static void test_exit_after_last_call(struct team *team)
{
    /* An exit fails the transfers between other ranks too. */
    struct recipe recipe = last_recipe(team, team->size == 2);
    struct trial trial;
    trial_prepare(&trial, team, &recipe);
    CHECK_OK(trial_start(&trial));
    CHECK_OK(trial_wait(&trial));
    if (team->rank != (recipe.root + 1) % team->size)
        team_exit(team);
    trial_check(&trial);
    trial_release(&trial);
}

static const struct test tests[] = {
    {"split", test_split, "a aaaa AAAA aabbcc abababab", 0},
    {"split-inherits-and-outlives", test_split_inherits_and_outlives, "aa aabc", TEST_UNJOINED},
    {"communicators-on-threads", test_communicators_on_threads, "aa AA aba", TEST_UNJOINED},
    {"ranks-on-threads", test_ranks_on_threads, "a A aa ab", TEST_UNJOINED},
    {"ranks-in-one-group", test_ranks_in_one_group, "a A aa ab", TEST_UNJOINED},
    {"tokens-keep-jobs-apart", test_tokens_keep_jobs_apart, "aaaa aabb", TEST_UNJOINED},
    {"name-is-free-again", test_name_is_free_again, "aaa aba", TEST_UNJOINED},
    {"socket-from-the-environment", test_socket_from_the_environment, "aa", TEST_UNJOINED},
    {"leave-after-last-call", test_leave_after_last_call, "aaaa AAA abc abba", TEST_UNJOINED},
    {"exit-after-last-call", test_exit_after_last_call,
     "aa aaa aaaa aaaaa aaaaaa AA AAA AAAA aA ab ba aab abb abc cba abab abcc AABB aabbcc", 0},
    {"flags-differ", test_flags_differ, "aa", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
