/*
 * Shares the control loop between users. A user's requests are served as they come, for a part of
 * each iteration of the loop. Further ones wait for the user's turn in the loop's mailbox, and so
 * does the freeing of what an ended session held. Until that is done, the user's other sessions
 * wait too, so that a job's successor never meets its remains. Requests beyond a rate wait for a
 * timer. The state lives in the account, on the control loop.
 */
#pragma once

#include "daemon/core/quota.h"

/* Whether the user's work may go on now, rather than in its turn. */
bool pacing_allows(struct account *account);

/* For work that began at `start`. */
void pacing_note_work(struct account *account, uint64_t start);

/* Whether the user is within the rate of requests. */
bool pacing_allows_request(const struct account *account);

/* The processor time that this thread has had. */
uint64_t pacing_thread_time(void);

/* A query counts for more if it has taken much of that time; pass 0 for other requests. */
void pacing_note_request(struct account *account, uint64_t query_time);
