/* A user who has reached a quota is told which, gets it back by freeing, and hinders nobody else.
 */
#include "tests/daemon/sharing/limited.h"
#include "tests/support/trial.h"

#include <string.h>

#define MOST 4

/* Takes one more of a kind, of which the setting allows MOST. */
struct kind {
    const char *setting, *name;
    coll_status (*take)(const struct daemon *daemon, coll_client *client, void **thing);
    void (*give)(coll_client *client, void *thing);
};

static coll_status take_connection(const struct daemon *daemon, UNUSED coll_client *client,
                                   void **thing)
{
    return coll_connect(daemon->socket, (coll_client **)thing);
}

static void give_connection(UNUSED coll_client *client, void *thing)
{
    coll_disconnect(thing);
}

static coll_status take_communicator(UNUSED const struct daemon *daemon, coll_client *client,
                                     void **thing)
{
    return coll_comm_join(client, "alone", 0, 1, NULL, (coll_comm **)thing);
}

static void give_communicator(UNUSED coll_client *client, void *thing)
{
    coll_comm_leave(thing);
}

static coll_status take_memory(UNUSED const struct daemon *daemon, coll_client *client,
                               void **thing)
{
    return coll_mem_alloc(client, 2 * MIB, COLL_HOST, thing);
}

/* So large that another thread frees it. */
static coll_status take_much_memory(UNUSED const struct daemon *daemon, coll_client *client,
                                    void **thing)
{
    return coll_mem_alloc(client, 64 * MIB, COLL_HOST, thing);
}

static void give_memory(coll_client *client, void *thing)
{
    CHECK_OK(coll_mem_free(client, thing));
}

/* The two connections that take the things count too. */
static const struct kind kinds[] = {
    {"user_connections=6", "user_connections", take_connection, give_connection},
    {"user_communicators=4", "user_communicators", take_communicator, give_communicator},
    {"user_regions=4", "user_regions", take_memory, give_memory},
    {"user_host_memory=8M", "user_host_memory", take_memory, give_memory},
    {"user_host_memory=256M", "user_host_memory", take_much_memory, give_memory},
};

struct holder {
    coll_client *clients[2];
    void *things[MOST];
};

/* Through two clients, since the quota is the user's. What has gone is refunded a moment later. */
static void holder_fill(struct holder *holder, const struct daemon *daemon, const struct kind *kind)
{
    check_case("%s, as user %u", kind->setting, geteuid());
    for (int i = 0; i < 2; i++)
        CHECK_EVENTUALLY(!coll_connect(daemon->socket, &holder->clients[i]));
    for (int i = 0; i < MOST; i++)
        CHECK_EVENTUALLY(!kind->take(daemon, holder->clients[i % 2], &holder->things[i]));
    char user[32];
    snprintf(user, sizeof user, "user %u ", geteuid());
    CHECK_FAILS(kind->take(daemon, holder->clients[0], &(void *){NULL}), COLL_ERR_LIMIT, kind->name,
                user);
}

/* Disconnecting frees the rest. */
static void holder_clear(struct holder *holder, const struct kind *kind)
{
    for (int i = 0; kind->take == take_connection && i < MOST; i++)
        coll_disconnect(holder->things[i]);
    for (int i = 0; i < 2; i++)
        coll_disconnect(holder->clients[i]);
}

static void test_refunds(UNUSED struct test_rank *self)
{
    for (const struct kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds); kind++) {
        struct daemon daemon;
        struct holder holder;
        limited_start(&daemon, kind->setting);
        holder_fill(&holder, &daemon, kind);
        for (int round = 0; round < 20; round++) {
            kind->give(holder.clients[0], holder.things[0]);
            if (kind->take == take_connection)
                CHECK_EVENTUALLY(!kind->take(&daemon, NULL, &holder.things[0]));
            else
                CHECK_OK(kind->take(&daemon, holder.clients[0], &holder.things[0]));
        }
        holder_clear(&holder, kind);
        holder_fill(&holder, &daemon, kind);
        holder_clear(&holder, kind);
        CHECK(daemon_stop(&daemon));
    }
}

/* What the daemon itself allocates for a user's calls counts too, and comes back after each. */
static void test_working_memory(struct test_rank *self)
{
    struct daemon daemon;
    struct test_rank own = *self;
    limited_start(&daemon, "user_host_memory=2M");
    CHECK_OK(coll_connect(daemon.socket, &own.client));
    CHECK_OK(rank_join(&own, "own", NULL));
    char *buffer, *rest;
    CHECK_OK(coll_mem_alloc(own.client, MIB, COLL_HOST, (void **)&buffer));
    for (int round = 0; round < 100; round++)
        CHECK_OK(coll_allreduce(own.comm, buffer, buffer + 8, 1, COLL_INT32, COLL_SUM, NULL));
    CHECK_OK(coll_mem_alloc(own.client, MIB - 64 * KIB, COLL_HOST, (void **)&rest));
    CHECK_FAILS(coll_allreduce(own.comm, buffer, buffer + 8, 1, COLL_INT32, COLL_SUM, NULL),
                COLL_ERR_LIMIT, "user_host_memory");
    coll_disconnect(own.client);
    CHECK(daemon_stop(&daemon));
}

/* The daemon goes by the effective user of the moment of connecting. */
static void test_users_quotas(UNUSED struct test_rank *self)
{
    users_check_possible();
    for (const struct kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds); kind++) {
        struct daemon daemon;
        struct holder holders[2];
        limited_start(&daemon, kind->setting);
        holder_fill(&holders[0], &daemon, kind);
        CHECK(seteuid(OTHER_USER) == 0);
        holder_fill(&holders[1], &daemon, kind);
        CHECK(seteuid(0) == 0);
        holder_clear(&holders[0], kind);
        holder_clear(&holders[1], kind);
        CHECK(daemon_stop(&daemon));
    }
}

/* Two jobs of one name, whose ranks would make one job if the user did not count. */
static void test_users_names(struct test_rank *self)
{
    users_check_possible();
    CHECK(seteuid(self->rank % 2 ? OTHER_USER : 0) == 0);
    struct test_rank own = {.rank = self->rank / 2, .size = 2};
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &own.client));
    CHECK_OK(rank_join(&own, "same", NULL));
    int sum = 1 << self->rank;
    CHECK_OK(coll_allreduce(own.comm, &sum, &sum, 1, COLL_INT32, COLL_SUM, NULL));
    CHECK(sum == (self->rank % 2 ? 10 : 5));
    rank_meet(self);
    CHECK(daemon_communicators(rank_daemon(self)) == 1);
    rank_meet(self);
    CHECK(seteuid(0) == 0);
    coll_disconnect(own.client);
}

int main(int argc, char **argv)
{
    static const struct test one_user[] = {
        {"refunds", test_refunds, "a", TEST_UNJOINED},
        {"working-memory", test_working_memory, "A", TEST_UNJOINED},
        {0},
    };
    static const struct test two_users[] = {
        {"users-quotas", test_users_quotas, "a", TEST_UNJOINED},
        {"users-names", test_users_names, "aaaa", TEST_UNJOINED},
        {0},
    };
    return tests_main(argc > 1 && strstr(argv[1], "users") ? two_users : one_user, argc, argv);
}
