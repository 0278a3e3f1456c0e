#include "libclient/gpu/host_function.h"

#include "gpu/api.h"
#include "libclient/gpu/capture.h"

struct single_use {
    void (*function)(void *);
    void *argument;
};

static void single_use_run(void *context)
{
    struct single_use *use = context;
    use->function(use->argument);
    free(use->argument);
    free(use);
}

static int single_use_enqueue(const struct gpu_driver *driver, void *stream, struct single_use use)
{
    struct single_use *kept = malloc(sizeof *kept);
    if (!kept)
        return API_OUT_OF_MEMORY;
    *kept = use;
    int error = driver->stream_call(stream, single_use_run, kept);
    if (error)
        free(kept);
    return error;
}

int host_function_enqueue(const struct call *call, void *stream, void (*function)(void *),
                          void *argument)
{
    const struct gpu_driver *driver = call->device->driver;
    const struct capture *capture = call->stream.capture;
    int error = capture
                    ? driver->graph_on_release(capture->graph, free, argument)
                    : single_use_enqueue(driver, stream, (struct single_use){function, argument});
    if (error)
        free(argument);
    return error || !capture ? error : driver->stream_call(stream, function, argument);
}
