#include "daemon/restart.h"

#include "daemon/cluster/conn/control_conn.h"
#include "daemon/core/log.h"
#include "daemon/device/gpu.h"
#include "daemon/session/drain.h"

#define INTERVAL_MS 100

static uv_timer_t timer;
static void (*restart_daemon)(void);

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
    if (service.stopping || drain_is_on() || daemon_is_needed())
        return;
    log_line(LOG_NOTICE, "restarting, to use the failed GPU again");
    restart_daemon();
}

static void on_failure(UNUSED struct message *message)
{
    log_line(LOG_ERR, "a GPU has failed; colld will restart once its last client has gone");
    uv_timer_start(&timer, on_tick, 0, INTERVAL_MS);
}

void restart_init(void (*restart)(void))
{
    restart_daemon = restart;
    uv_timer_init(&service.loop, &timer);
    uv_unref((uv_handle_t *)&timer);
    gpus_report_failure(&service.mailbox, on_failure);
}
