#include "daemon/cluster/conn/heartbeat.h"

#include "daemon/core/service.h"

#define TICKS_PER_TIMEOUT 20
#define TICKS_BEFORE_PROBING 2
#define TICKS_BEFORE_DOUBT 6
/* An outage may begin just before a probe, and after its end the connection must be resumed. */
#define TICKS_BEFORE_EXPIRY (TICKS_BEFORE_PROBING + TICKS_PER_TIMEOUT + 2)

static struct list heartbeats = {&heartbeats, &heartbeats};
static const struct heartbeat_handler *handler;
static uv_timer_t timer;

static void heartbeat_tick(struct heartbeat *heartbeat)
{
    if (!handler->is_watched(heartbeat)) {
        heartbeat->silent_ticks = 0;
        return;
    }
    heartbeats_wake();
    if (++heartbeat->silent_ticks >= TICKS_BEFORE_EXPIRY)
        handler->expired(heartbeat);
    else if (heartbeat->silent_ticks >= TICKS_BEFORE_PROBING)
        handler->probe(heartbeat, heartbeat->silent_ticks >= TICKS_BEFORE_DOUBT);
}

/* One connection's end may close others, so the list is rotated instead of walked. */
static void on_tick(UNUSED uv_timer_t *handle)
{
    static struct list end;
    list_append(&heartbeats, &end);
    for (struct list *node; (node = heartbeats.next) != &end;) {
        list_remove(node);
        list_append(&heartbeats, node);
        heartbeat_tick(CONTAINER_OF(node, struct heartbeat, node));
    }
    list_remove(&end);
}

uint64_t heartbeat_tick_ms(void)
{
    return service.config.peer_timeout / TICKS_PER_TIMEOUT;
}

void heartbeats_wake(void)
{
    if (!uv_is_active((uv_handle_t *)&timer))
        uv_timer_start(&timer, on_tick, heartbeat_tick_ms(), 0);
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
