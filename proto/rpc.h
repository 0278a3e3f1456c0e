/* The client's end of the daemon's socket. Any thread may ask; replies find their askers by id. */
#pragma once

#include "base/error.h"
#include "base/list.h"
#include "proto/client.pb-c.h"
#include "proto/frame.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/un.h>

/* How long a daemon may take over a question that waits for no other rank. */
#define DIAL_TIMEOUT (30 * SECOND)

struct answer {
    Colld__Reply *reply;
    int fds[FRAME_MAX_FDS];
};

#define ANSWER_INIT {NULL, {-1, -1}}

struct dial {
    int socket;
    int daemon; /* readable once that process has exited */
    char path[sizeof((struct sockaddr_un *)0)->sun_path];
    pthread_mutex_t write_lock;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list askers;
    uint64_t last_id;
    uint64_t pulse_interval, pulses_allowed; /* these two never change */
    uint64_t pulse_due, missed_pulses;
    bool pulse_sent;     /* and nothing has been heard since */
    _Atomic bool silent; /* that is why the connection was given up */
    bool reading;        /* one asker at a time reads for all, and owns what follows */

    uint8_t header[FRAME_HEADER_BYTES];
    uint8_t *payload;
    size_t received;
    int fds[FRAME_MAX_FDS];
};

/* NULL means $COLLD_SOCKET, then the default. Close the dial whether or not this succeeds. */
coll_status dial_open(struct dial *dial, const char *path, struct fault *fault);
void dial_close(struct dial *dial);

/* Sends a message that has no reply. */
coll_status dial_tell(struct dial *dial, const Colld__Ask *ask, struct fault *fault);

/* Fails unless the reply is a success with the expected body. The answer may be NULL. */
coll_status dial_ask(struct dial *dial, Colld__Ask *ask, uint64_t timeout,
                     Colld__Reply__BodyCase expected, struct answer *answer, struct fault *fault);

/*
 * A stopped daemon closes no socket. So whoever has waited for pulse_interval, on anything, calls
 * this, and again at that interval. It waits for no reply, and breaks the connection if the daemon
 * stays silent for $COLL_DAEMON_TIMEOUT_MS.
 */
void dial_take_pulse(struct dial *dial);

/* Unlike a closed socket, this proves that the daemon touches no memory any more. */
bool dial_daemon_has_exited(const struct dial *dial);

/* The fault for a daemon that has gone. */
coll_status dial_lost(const struct dial *dial, struct fault *fault);

void answer_clear(struct answer *answer);
