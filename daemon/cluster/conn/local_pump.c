#include "daemon/cluster/conn/local_pump.h"

#include "daemon/core/service.h"

static struct list ends = {&ends, &ends};
static uv_prepare_t pump;

static bool any_is_behind(void)
{
    list_for_each(struct local_end, end, &ends, node)
        if (framed_socket_is_behind(end->socket))
            return true;
    return false;
}

static void on_prepare(UNUSED uv_prepare_t *handle)
{
    while (any_is_behind()) {
        struct local_end *end = list_first(&ends, struct local_end, node);
        list_remove(&end->node);
        list_append(&ends, &end->node);
        framed_socket_pump(end->socket);
    }
}

void local_pump_init(void)
{
    uv_prepare_init(&service.loop, &pump);
    uv_prepare_start(&pump, on_prepare);
    uv_unref((uv_handle_t *)&pump);
}

void local_pump_add(struct local_end *end, struct framed_socket *socket)
{
    end->socket = socket;
    list_append(&ends, &end->node);
}
