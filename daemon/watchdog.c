#include "daemon/watchdog.h"

#include "daemon/comm/communicator.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"
#include "daemon/engine/engine.h"
#include "daemon/session/drain.h"

#include <signal.h>
#include <systemd/sd-daemon.h>

#define STATUS_INTERVAL_MS 2000
#define FEEDS_PER_TIMEOUT 4

static uv_timer_t status_timer, watchdog_timer;
static uint64_t timeout_us;

/*
 * The watchdog is fed when this message has been through the engine and back, so systemd notices if
 * either thread hangs. A job that waits for its own ranks holds up neither.
 */
static struct {
    struct message message;
    bool away, missed;
} probe;

void watchdog_notify(const char *state)
{
    if (!service.retired)
        sd_notify(false, state);
}

/* SIGKILL also ends a process that is stopped. */
static void kill_timer_restart(void)
{
    static timer_t timer;
    static bool exists;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    if ((exists = exists || !timer_create(CLOCK_MONOTONIC, &event, &timer)))
        timer_settime(timer, 0,
                      &(struct itimerspec){.it_value = timespec_from(timeout_us * MICROSECOND)},
                      NULL);
}

void watchdog_retire(void)
{
    uv_timer_stop(&status_timer);
    if (timeout_us)
        kill_timer_restart();
}

static void probe_return(UNUSED struct message *message)
{
    probe.away = probe.missed = false;
    if (service.retired)
        kill_timer_restart();
    watchdog_notify("WATCHDOG=1");
    service_release();
}

static void probe_on_engine(struct message *message)
{
    engine_tell_control(message, probe_return);
}

static void on_watchdog_due(UNUSED uv_timer_t *timer)
{
    if (probe.away && !probe.missed)
        log_line(LOG_WARNING, "the engine does not answer, so the watchdog is not fed");
    probe.missed = probe.away;
    if (probe.away || service.stopping)
        return;
    probe.away = true;
    service_hold();
    engine_post(&probe.message, probe_on_engine);
}

static void on_status_due(uv_timer_t *timer)
{
    static char last[128];
    size_t communicators = 0, ranks = 0, failed = 0;
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        communicators++;
        ranks += communicator->staying;
        failed += communicator->err.status != COLL_OK;
    }
    char line[sizeof last];
    snprintf(line, sizeof line, "STATUS=%s: %zu communicator%s (%zu failed), %zu rank%s",
             drain_is_on() ? "Draining" : "Serving", communicators, communicators == 1 ? "" : "s",
             failed, ranks, ranks == 1 ? "" : "s");
    if (siblings_exist())
        text_append(line, sizeof line, ", and jobs from before an upgrade");
    if (strcmp(line, last) != 0 && sd_notify(false, line) <= 0)
        uv_timer_stop(timer);
    memcpy(last, line, sizeof last);
}

static void timer_start(uv_timer_t *timer, uv_timer_cb due, uint64_t interval_ms)
{
    uv_timer_init(&service.loop, timer);
    uv_timer_start(timer, due, 0, interval_ms);
    uv_unref((uv_handle_t *)timer);
}

void watchdog_start(void)
{
    timer_start(&status_timer, on_status_due, STATUS_INTERVAL_MS);
    if (sd_watchdog_enabled(false, &timeout_us) > 0)
        timer_start(&watchdog_timer, on_watchdog_due,
                    max_u64(timeout_us / 1000 / FEEDS_PER_TIMEOUT, 1));
}
