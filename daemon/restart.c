#include "daemon/restart.h"

#include "daemon/cluster/conn/control_conn.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"
#include "daemon/device/gpu.h"
#include "daemon/session/drain.h"

#define INTERVAL_MS 100

static uv_timer_t timer, idle_timer;
static void (*restart_daemon)(void), (*stop_daemon)(void);
static uint64_t needed_at;

/* A client needs it even between two communicators, and so does a job that it only coordinates. */
static bool daemon_is_needed(void)
{
    list_for_each(struct session, session, sessions_all(), node)
        if (!session->admin)
            return true;
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        if (conn->authenticated && conn->handler->in_use(conn))
            return true;
    return false;
}

static void on_tick(UNUSED uv_timer_t *handle)
{
    /* A restart would end the drain. */
    if (service.stopping || service.retired || drain_is_on() || daemon_is_needed())
        return;
    log_line(LOG_NOTICE, "restarting, to use the failed GPU again");
    restart_daemon();
}

static void on_failure(UNUSED struct message *message)
{
    log_line(LOG_ERR, "a GPU has failed; colld will restart once its last client has gone");
    uv_timer_start(&timer, on_tick, 0, INTERVAL_MS);
}

static void on_idle_tick(UNUSED uv_timer_t *handle)
{
    if (service.stopping || service.retired || siblings_exist() || daemon_is_needed()) {
        needed_at = uv_now(&service.loop);
    } else if (uv_now(&service.loop) - needed_at >= service.config.exit_when_idle) {
        log_line(LOG_INFO, "stopping, as exit_when_idle asks");
        stop_daemon();
    }
}

void restart_init(void (*restart)(void), void (*stop)(void))
{
    restart_daemon = restart;
    stop_daemon = stop;
    if (service.config.exit_when_idle) {
        uv_update_time(&service.loop);
        needed_at = uv_now(&service.loop);
        uv_timer_init(&service.loop, &idle_timer);
        uv_unref((uv_handle_t *)&idle_timer);
        uv_timer_start(&idle_timer, on_idle_tick, INTERVAL_MS, INTERVAL_MS);
    }
    uv_timer_init(&service.loop, &timer);
    uv_unref((uv_handle_t *)&timer);
    gpus_report_failure(&service.mailbox, on_failure);
}
