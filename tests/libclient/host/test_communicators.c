/* Ways to form and use communicators: splits, threads, tokens, and ranks that end early. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <stdio.h>

#define THREADS 3

static void rank_exercise(struct test_rank *self, size_t steps)
{
    CHECK(coll_comm_rank(self->comm) == self->rank && coll_comm_size(self->comm) == self->size);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_BFLOAT16, .count = 3000});
    trial_run(self, &(struct recipe){ALLGATHER, COLL_INT32, .count = 10});
    sweep_random(self, &host_palette, steps, 100 * KIB);
}

/* Splits, and works out from all ranks' colours and keys what the part must be. */
static struct test_rank rank_split(struct test_rank *self, const int *colors, const int *keys)
{
    int color = colors[self->rank];
    struct test_rank part = *self;
    check_case("splitting with colour %d and key %d", color, keys[self->rank]);
    CHECK_OK(coll_comm_split(self->comm, color, keys[self->rank], NULL, &part.comm));
    CHECK((part.comm == NULL) == (color == COLL_NO_COLOR));
    part.common = hash_mix(random_next(&self->common), (uint64_t)color + 2);
    part.size = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (colors[rank] != color)
            continue;
        int place = 0;
        for (int other = 0; other < self->size; other++)
            place += colors[other] == color &&
                     (keys[other] < keys[rank] || (keys[other] == keys[rank] && other < rank));
        part.nodes[place] = self->nodes[rank];
        part.rank = rank == self->rank ? place : part.rank;
        part.size++;
    }
    return part;
}

static struct test_rank rank_split_randomly(struct test_rank *self)
{
    int colors[MAX_COMM_SIZE] = {0};
    int keys[MAX_COMM_SIZE] = {0};
    for (int rank = 0; rank < self->size; rank++) {
        uint64_t choice = random_below(&self->common, 7);
        colors[rank] = choice == 6 ? COLL_NO_COLOR : (int)(choice % 2) * 1000;
        keys[rank] = (int)random_below(&self->common, 4) - 2;
    }
    return rank_split(self, colors, keys);
}

static void test_split(struct test_rank *self)
{
    for (int round = 0; round < 4; round++) {
        struct test_rank part = rank_split_randomly(self);
        if (part.comm) {
            rank_exercise(&part, 3);
            struct test_rank piece = rank_split_randomly(&part);
            rank_leave(&part);
            if (piece.comm)
                rank_exercise(&piece, 1);
            rank_leave(&piece);
        }
        rank_exercise(self, 0);
    }
}

/* The expected bits depend on the flag, so they show whether it was inherited. */
static void test_split_inherits_and_outlives(struct test_rank *self)
{
    static const int same[MAX_COMM_SIZE] = {0};
    static const int reversed[MAX_COMM_SIZE] = {0, -1, -2, -3, -4, -5, -6, -7};
    CHECK_OK(rank_join(self, "narrow", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    struct test_rank part = rank_split(self, same, reversed);
    rank_leave(self);
    rank_exercise(&part, 3);
    rank_leave(&part);
}

static void test_flags_differ(struct test_rank *self)
{
    static const char advice[] = "give all the same flags and COLL_ORDER";
    char name[COMM_NAME_SIZE];
    coll_comm *comm;
    coll_comm_options options = {.size = sizeof options, .flags = self->rank ? COLL_ORDER_ANY : 0};
    CHECK_FAILS(rank_join(self, "flags", &options), COLL_ERR_MISMATCH, advice);

    check_case("a spare");
    comm_name_for(name, "spares");
    if (self->rank) {
        CHECK_FAILS(coll_comm_join_spare(self->client, name, &options, &comm), COLL_ERR_MISMATCH,
                    advice);
        CHECK_OK(coll_comm_join_spare(self->client, name, NULL, &comm));
    } else {
        struct test_rank alone = {self->client, .size = 1};
        CHECK_OK(rank_join(&alone, "alone", NULL));
        CHECK_OK(coll_comm_grow(alone.comm, name, 1, NULL, &comm));
        rank_leave(&alone);
    }
    CHECK_OK(coll_comm_leave(comm));
}

static void threads_run(void *(*run)(void *), struct test_rank ranks[THREADS])
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run, &ranks[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void *thread_exercise(void *self)
{
    rank_exercise(self, 25);
    rank_leave(self);
    return NULL;
}

static void test_communicators_on_threads(struct test_rank *self)
{
    struct test_rank ranks[THREADS];
    for (int i = 0; i < THREADS; i++)
        ranks[i] = rank_join_another(self, (char[]){(char)('x' + i), '\0'}, NULL);
    threads_run(thread_exercise, ranks);
}

/* Each process holds ranks p, p + size and so on, all through one client. */
static void ranks_make(const struct test_rank *self, struct test_rank ranks[THREADS])
{
    for (int i = 0; i < THREADS; i++) {
        ranks[i] = *self;
        ranks[i].rank = self->rank + i * self->size;
        ranks[i].size = THREADS * self->size;
        ranks[i].own = hash_mix(self->own, (uint64_t)i);
        for (int rank = 0; rank < ranks[i].size; rank++)
            ranks[i].nodes[rank] = self->nodes[rank % self->size];
    }
}

static void *thread_join(void *self)
{
    CHECK_OK(rank_join(self, "threads", NULL));
    return NULL;
}

static void test_ranks_on_threads(struct test_rank *self)
{
    struct test_rank ranks[THREADS];
    ranks_make(self, ranks);
    threads_run(thread_join, ranks);
    threads_run(thread_exercise, ranks);
}

static void test_ranks_in_one_group(struct test_rank *self)
{
    struct test_rank ranks[THREADS];
    ranks_make(self, ranks);
    threads_run(thread_join, ranks);
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(THREADS);
    for (int round = 0; round < 30; round++) {
        for (int i = 0; i < THREADS; i++) {
            struct recipe recipe = recipe_any(&ranks[i], &host_palette, 300 * KIB);
            trial_prepare(&trials[i], &ranks[i], &recipe);
        }
        trials_run(trials, THREADS, true);
    }
    for (int i = 0; i < THREADS; i++)
        rank_leave(&ranks[i]);
}

/* Two jobs of two ranks each have one name. One finds its token in the environment. */
static void test_tokens_keep_jobs_apart(struct test_rank *self)
{
    int job = self->rank % 2;
    struct test_rank pair = {self->client, .rank = self->rank / 2, .size = 2,
                             .nodes = {self->nodes[job], self->nodes[job + 2]},
                             .common = self->common + (uint64_t)job};
    setenv("COLL_TOKEN", "first", 1);
    CHECK_OK(rank_join(&pair, "job", &(coll_comm_options){.token = job ? "second" : NULL}));
    rank_exercise(&pair, 3);
    rank_leave(&pair);
}

static void test_name_is_free_again(struct test_rank *self)
{
    for (int round = 0; round < 20; round++) {
        CHECK_OK(rank_join(self, "again", NULL));
        trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 10});
        rank_leave(self);
    }
}

static void test_socket_from_the_environment(struct test_rank *self)
{
    struct test_rank other = *self;
    setenv("COLLD_SOCKET", rank_daemon(self)->socket, 1);
    CHECK_OK(coll_connect(NULL, &other.client));
    CHECK_OK(rank_join(&other, "found", NULL));
    rank_exercise(&other, 0);
    coll_disconnect(other.client);
}

/* Rooted operations let some ranks finish long before others. */
static struct recipe last_recipe(struct test_rank *self, bool transfers)
{
    static const enum operation choices[] = {ALLREDUCE, BROADCAST, REDUCE, GATHER, SCATTER, SHIFT};
    static const size_t sizes[] = {16, 12 * KIB, 3 * MIB};
    return recipe_random(self, &host_palette,
                         choices[random_below(&self->common, ARRAY_SIZE(choices) - !transfers)],
                         sizes[random_below(&self->common, ARRAY_SIZE(sizes))]);
}

/* Odd ranks go the moment their call returns; even ones stay to check it. */
static void test_leave_after_last_call(struct test_rank *self)
{
    for (int round = 0; round < 12; round++) {
        char label[16];
        snprintf(label, sizeof label, "turn%d", round);
        struct test_rank brief = *self;
        CHECK_OK(coll_connect(rank_daemon(self)->socket, &brief.client));
        CHECK_OK(rank_join(&brief, label, NULL));
        struct recipe recipe = last_recipe(&brief, true);
        struct trial trial;
        trial_prepare(&trial, &brief, &recipe);
        CHECK_OK(trial_start(&trial));
        CHECK_OK(trial_wait(&trial));
        if (self->rank % 2)
            rank_leave(&brief);
        trial_check(&trial);
        trial_release(&trial);
        coll_disconnect(brief.client);
        self->common = brief.common;
    }
}

static void test_exit_after_last_call(struct test_rank *self)
{
    /* An exit fails the transfers between other ranks too. */
    struct recipe recipe = last_recipe(self, self->size == 2);
    struct trial trial;
    trial_prepare(&trial, self, &recipe);
    CHECK_OK(trial_start(&trial));
    CHECK_OK(trial_wait(&trial));
    if (self->rank != (recipe.root + 1) % self->size)
        rank_exit(self);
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
