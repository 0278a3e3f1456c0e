#include "daemon/session/pacing.h"

#include "daemon/core/service.h"

#define TIME_PER_ITERATION (500 * MICROSECOND)
#define REQUEST_INTERVAL (10 * MICROSECOND)
#define REQUEST_BURST (1 * SECOND)
#define QUERY_SHARE 2 /* a user's queries get one part in so many of the loop's time */
/* None counts for more, so that the user's ranks never take the daemon for stopped. */
#define LONGEST_QUERY (250 * MILLISECOND)

bool pacing_allows(struct account *account)
{
    if (account->control.loop_time != uv_now(&service.loop)) {
        account->control.loop_time = uv_now(&service.loop);
        account->control.spent = 0;
    }
    return account->control.spent < TIME_PER_ITERATION && !account->control.ending;
}

void pacing_note_work(struct account *account, uint64_t start)
{
    account->control.spent += clock_now() - start;
}

bool pacing_allows_request(const struct account *account)
{
    return rate_allows(&account->control.requests, clock_now(), REQUEST_BURST);
}

uint64_t pacing_thread_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

void pacing_note_request(struct account *account, uint64_t query_time)
{
    uint64_t cost = QUERY_SHARE * min_u64(query_time, LONGEST_QUERY);
    rate_spend(&account->control.requests, clock_now(), max_u64(cost, REQUEST_INTERVAL));
}
