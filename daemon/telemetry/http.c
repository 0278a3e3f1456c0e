/* libmicrohttpd is loaded only when it is needed, since it brings a TLS library with it. */
#include "daemon/telemetry/http.h"

#include "daemon/telemetry/metrics.h"
#include "proto/admin/prometheus.h"

#include <dlfcn.h>
#include <microhttpd.h>

#define LIBRARY "libmicrohttpd.so.12"
#define MAX_CONNECTIONS 64U
#define IDLE_SECONDS 10U
/* Anybody may ask, and must not keep the control loop busy. */
#define PAGE_LIFETIME (1 * SECOND)

#define FUNCTIONS(X)                                                                               \
    X(start_daemon)                                                                                \
    X(stop_daemon)                                                                                 \
    X(get_daemon_info)                                                                             \
    X(add_connection)                                                                              \
    X(run)                                                                                         \
    X(get_timeout)                                                                                 \
    X(create_response_from_buffer) X(add_response_header) X(queue_response) X(destroy_response)

static struct {
#define DECLARE(name) __typeof__(MHD_##name) *(name);
    FUNCTIONS(DECLARE)
} mhd;

static struct {
    struct MHD_Daemon *daemon;
    struct listener listener;
    uv_poll_t poll;
    uv_timer_t timer;
    struct MHD_Response *page, *refusal;
    uint64_t page_expires;
} http;

static bool library_load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW);
    bool complete = library;
#define LOAD(name) complete = complete && (mhd.name = dlsym(library, "MHD_" #name));
    FUNCTIONS(LOAD)
    return complete;
}

static struct MHD_Response *response_new(char *text, size_t size)
{
    struct MHD_Response *response =
        mhd.create_response_from_buffer(size, text, MHD_RESPMEM_MUST_COPY);
    if (response)
        mhd.add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                                "text/plain; version=0.0.4; charset=utf-8");
    return response;
}

static struct MHD_Response *page_render(void)
{
    CLEANUP(free_pointer) char *text = NULL;
    size_t size = 0;
    json_auto_t *document = metrics_describe(NULL);
    FILE *stream = document ? open_memstream(&text, &size) : NULL;
    if (!stream)
        return NULL;
    prometheus_write(stream, document);
    return fclose(stream) ? NULL : response_new(text, size);
}

static enum MHD_Result on_request(UNUSED void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, UNUSED const char *version,
                                  UNUSED const char *body, UNUSED size_t *body_size,
                                  UNUSED void **state)
{
    if (strcmp(path, "/metrics") != 0 ||
        (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0))
        return mhd.queue_response(connection, MHD_HTTP_NOT_FOUND, http.refusal);
    if (!http.page || clock_now() > http.page_expires) {
        mhd.destroy_response(http.page);
        http.page = page_render();
        http.page_expires = clock_now() + PAGE_LIFETIME;
    }
    return http.page ? mhd.queue_response(connection, MHD_HTTP_OK, http.page) : MHD_NO;
}

static void http_run(uv_timer_t *timer)
{
    MHD_UNSIGNED_LONG_LONG milliseconds;
    mhd.run(http.daemon);
    /* At least 1: libuv would run a timer that is due at once without polling in between. */
    if (mhd.get_timeout(http.daemon, &milliseconds) == MHD_YES)
        uv_timer_start(timer, http_run, max_u64(milliseconds, 1), 0);
}

static void on_ready(UNUSED uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    http_run(&http.timer);
}

static void on_accepted(int socket)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    getpeername(socket, (struct sockaddr *)&address, &length);
    /* It closes the socket if it refuses it. */
    mhd.add_connection(http.daemon, socket, (struct sockaddr *)&address, length);
    http_run(&http.timer);
}

coll_status http_load(struct error *err)
{
    if (!library_load())
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "metrics_listen needs libmicrohttpd, which cannot be loaded: %s",
                         dlerror());
    return COLL_OK;
}

coll_status http_open(const char *address, int socket, struct error *err)
{
    static char refusal[] = "There is only GET /metrics.\n";
    if (http_load(err))
        return err->status;
    http.refusal = response_new(refusal, strlen(refusal));
    struct MHD_Daemon *daemon =
        mhd.start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET, 0, NULL, NULL, on_request, NULL,
                         MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
                         MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
    if (!http.refusal || !daemon ||
        uv_poll_init(&service.loop, &http.poll,
                     mhd.get_daemon_info(daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd))
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot start the server for metrics");
    http.daemon = daemon;
    uv_timer_init(&service.loop, &http.timer);
    uv_poll_start(&http.poll, UV_READABLE, on_ready);
    if (socket < 0
            ? listener_open_tcp(&http.listener, &service.loop, address, true, on_accepted, err)
            : listener_inherit(&http.listener, &service.loop, socket, on_accepted, err))
        return err->status;
    return COLL_OK;
}

const struct listener *http_listener(void)
{
    return http.daemon ? &http.listener : NULL;
}

void http_close(void)
{
    if (!http.daemon)
        return;
    listener_close(&http.listener);
    uv_close((uv_handle_t *)&http.poll, NULL);
    uv_close((uv_handle_t *)&http.timer, NULL);
    mhd.stop_daemon(http.daemon);
    mhd.destroy_response(http.page);
    mhd.destroy_response(http.refusal);
    http.daemon = NULL;
}
