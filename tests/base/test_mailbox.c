/* The order in which a mailbox serves its shares, and the limit on a rate. */
#include "base/mailbox.h"
#include "base/rate.h"
#include "tests/support/unit.h"

#include <poll.h>

static struct mailbox mailbox;
static struct mailbox_share shares[2];
static struct message messages[128]; /* [letter] */
static char order[32];
static int repeats;

static void note(struct message *message)
{
    order[strlen(order)] = (char)(message - messages);
    if (message == &messages['r'] && repeats--)
        mailbox_repeat(&mailbox, &shares[0], message);
}

/* Small letters go to one share, capitals to the other, and digits to none. */
static void post(const char *letters)
{
    for (const char *at = letters; *at; at++)
        mailbox_post_to(&mailbox, *at < 'A' ? NULL : &shares[*at < 'a'], &messages[(int)*at], note);
}

static void drain_gives(uint64_t nanoseconds, const char *expected, int is_still_full)
{
    memset(order, 0, sizeof order);
    assert_int_equal(mailbox_drain(&mailbox, nanoseconds), *expected != 0);
    assert_string_equal(order, expected);
    assert_int_equal(poll(&(struct pollfd){.fd = mailbox.fd, .events = POLLIN}, 1, 0),
                     is_still_full);
}

static void test_shares_take_turns(UNUSED void **state)
{
    post("abcdAB12");
    drain_gives(UINT64_MAX, "12aAbBcd", 0);
    post("abA");
    drain_gives(0, "a", 1);
    post("1");
    drain_gives(UINT64_MAX, "1Ab", 0);
    drain_gives(UINT64_MAX, "", 0);
}

static void test_a_repeat_keeps_its_place(UNUSED void **state)
{
    repeats = 2;
    post("raAB");
    drain_gives(UINT64_MAX, "rArBra", 0);
}

static void test_a_held_share_waits_alone(UNUSED void **state)
{
    post("a");
    mailbox_hold(&mailbox, &shares[0], true);
    post("bA");
    drain_gives(UINT64_MAX, "A", 0);
    mailbox_hold(&mailbox, &shares[0], false);
    drain_gives(UINT64_MAX, "ab", 0);
}

static int events_allowed(struct rate *rate, uint64_t now)
{
    int count = 0;
    for (; rate_allows(rate, now, 100); count++)
        rate_spend(rate, now, 10);
    return count;
}

static void test_a_rate_saves_up_one_burst(UNUSED void **state)
{
    struct rate rate = {0};
    assert_int_equal(events_allowed(&rate, 1000), 10);
    assert_int_equal(events_allowed(&rate, 1000), 0);
    assert_int_equal(events_allowed(&rate, 1030), 3);
    assert_int_equal(events_allowed(&rate, 9000), 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shares_take_turns),
        cmocka_unit_test(test_a_repeat_keeps_its_place),
        cmocka_unit_test(test_a_held_share_waits_alone),
        cmocka_unit_test(test_a_rate_saves_up_one_burst),
    };
    mailbox_share_init(&shares[0]);
    mailbox_share_init(&shares[1]);
    return mailbox_init(&mailbox) ? cmocka_run_group_tests(tests, NULL, NULL) : EXIT_FAILURE;
}
