#include "daemon/cluster/conn/heartbeat.h"

#include "daemon/core/service.h"

/* The last tick of peer_timeout is left for the news to reach the ranks. */
#define TICKS_PER_TIMEOUT 10
#define TICKS_BEFORE_PROBING 2

static struct list heartbeats = {&heartbeats, &heartbeats};
static const struct heartbeat_handler *handler;
static uv_timer_t timer;

static void on_tick(UNUSED uv_timer_t *handle)
{
    list_for_each(struct heartbeat, heartbeat, &heartbeats, node) {
        if (!handler->is_watched(heartbeat)) {
            heartbeat->silent_ticks = 0;
            continue;
        }
        heartbeats_wake();
        if (++heartbeat->silent_ticks >= TICKS_PER_TIMEOUT - 1)
            handler->expired(heartbeat);
        else if (heartbeat->silent_ticks > TICKS_BEFORE_PROBING)
            handler->probe(heartbeat);
    }
}

void heartbeats_wake(void)
{
    if (!uv_is_active((uv_handle_t *)&timer))
        uv_timer_start(&timer, on_tick, service.config.peer_timeout / TICKS_PER_TIMEOUT, 0);
}

void heartbeats_init(const struct heartbeat_handler *heartbeat_handler)
{
    handler = heartbeat_handler;
    uv_timer_init(&service.loop, &timer);
    uv_unref((uv_handle_t *)&timer);
}

void heartbeat_add(struct heartbeat *heartbeat)
{
    list_append(&heartbeats, &heartbeat->node);
}
