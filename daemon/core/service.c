#include "daemon/core/service.h"

#include "base/text.h"

#define MAIL_TIME (500 * MICROSECOND) /* of one iteration of the loop */

struct service service;
const struct error out_of_memory = {COLL_ERR_NO_MEMORY, "colld is out of memory"};

static uv_poll_t mail;
static unsigned holds;

static void on_mail(UNUSED uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    mailbox_drain(&service.mailbox, MAIL_TIME);
}

bool service_init(const struct config *config)
{
    service.config = *config;
    text_escape(service.node, sizeof service.node, config->node_name);
    service.id = random_id();
    service.started = clock_now();
    if (uv_loop_init(&service.loop) || !mailbox_init(&service.mailbox) ||
        uv_poll_init(&service.loop, &mail, service.mailbox.fd))
        return false;
    uv_poll_start(&mail, UV_READABLE, on_mail);
    uv_unref((uv_handle_t *)&mail);
    return true;
}

static void close_handle(uv_handle_t *handle, UNUSED void *argument)
{
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

void service_clear(void)
{
    uv_walk(&service.loop, close_handle, NULL);
    uv_run(&service.loop, UV_RUN_DEFAULT);
    uv_loop_close(&service.loop);
    mailbox_clear(&service.mailbox);
}

uint64_t random_id(void)
{
    uint64_t id;
    arc4random_buf(&id, sizeof id);
    return id | 1;
}

void service_hold(void)
{
    if (!holds++)
        uv_ref((uv_handle_t *)&mail);
}

void service_release(void)
{
    if (!--holds)
        uv_unref((uv_handle_t *)&mail);
}
