#include "daemon/device/idle_gpus.h"

#include "daemon/core/service.h"
#include "daemon/core/work_item.h"
#include "daemon/device/gpu.h"

#define LONGEST_INTERVAL_MS 1000

static struct {
    uv_timer_t timer;
    struct work_item work_item;
    uint64_t timeout_ms;
    bool watching; /* the timer or the work item is under way */
    bool any_open;
} idle;

static void look_run(UNUSED struct work_item *work_item)
{
    idle.any_open = gpus_close_idle(idle.timeout_ms * MILLISECOND);
}

/* The worker keeps its order, so an import that this look has missed ends after it. */
static void look_done(UNUSED struct work_item *work_item)
{
    idle.watching = false;
    if (idle.any_open)
        idle_gpus_watch();
}

static void on_tick(UNUSED uv_timer_t *timer)
{
    idle.timeout_ms = service.config.gpu_idle_timeout;
    work_item_start(&idle.work_item, look_run, look_done);
}

void idle_gpus_init(void)
{
    uv_timer_init(&service.loop, &idle.timer);
    uv_unref((uv_handle_t *)&idle.timer);
}

void idle_gpus_watch(void)
{
    if (idle.watching)
        return;
    idle.watching = true;
    uv_timer_start(&idle.timer, on_tick,
                   min_u64(service.config.gpu_idle_timeout, LONGEST_INTERVAL_MS), 0);
}
