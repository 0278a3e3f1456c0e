/* Creates, repairs and destroys a struct coll_experts. */
#include "libclient/experts/experts.h"

#include "libclient/client/options.h"
#include "libclient/experts/buffers.h"
#include "libclient/experts/steps.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/watch.h"

#include <sys/mman.h>

static coll_status limit_check(const char *name, size_t value, size_t most, struct error *err)
{
    if (value && value <= most)
        return COLL_OK;
    return error_set(err, value ? COLL_ERR_LIMIT : COLL_ERR_INVALID,
                     "%s is %zu, and must be from 1 to %zu", name, value, most);
}

static coll_status options_check(const coll_experts_options *options, uint32_t ranks,
                                 struct error *err)
{
    if (options->flags & ~COLL_EXPERTS_ON_HOST || options->reserved)
        return error_set(err, COLL_ERR_INVALID, "options->flags %#x or ->reserved is unknown",
                         options->flags);
    if (limit_check("expert_count", options->expert_count, EXPERTS_MOST, err) ||
        limit_check("top_k", options->top_k, EXPERTS_MOST_TOP_K, err) ||
        limit_check("hidden", options->hidden, EXPERTS_MOST_HIDDEN, err) ||
        limit_check("row_multiple", options->row_multiple, EXPERTS_MOST_MULTIPLE, err) ||
        limit_check("max_tokens", options->max_tokens, EXPERTS_MOST_TOKENS, err) ||
        limit_check("max_tokens times top_k", options->max_tokens * options->top_k,
                    EXPERTS_MOST_ENTRIES, err) ||
        limit_check("max_tokens times the ranks", options->max_tokens * ranks,
                    EXPERTS_MOST_ALL_TOKENS, err))
        return err->status;
    if (options->expert_count % ranks)
        return error_set(err, COLL_ERR_INVALID,
                         "expert_count is %zu, which is no multiple of the %u ranks",
                         options->expert_count, ranks);
    return COLL_OK;
}

static void experts_watch(struct attachment *attachment)
{
    struct coll_experts *experts = CONTAINER_OF(attachment, struct coll_experts, attachment);
    if (experts->device)
        fault_report(experts);
}

static void gpu_state_clear(struct coll_experts *experts)
{
    DEVICE_GUARD(guard, experts->device);
    for (size_t i = 0; !guard.error && i < MOST_STARTED; i++)
        guard.driver->event_destroy(experts->started[i].event);
    for (size_t i = 0; !guard.error && i < ARRAY_SIZE(experts->streams); i++) {
        guard.driver->event_destroy(experts->streams[i].event);
        side_streams_clear(&experts->streams[i].side);
    }
    if (!guard.error && experts->mapped_fault)
        guard.driver->host_unregister(experts->fault);
}

/* Freeing GPU memory waits for the last kernels, so it comes first. */
static void experts_free(struct attachment *attachment)
{
    struct coll_experts *experts = CONTAINER_OF(attachment, struct coll_experts, attachment);
    struct coll_client *client = experts->comm->client;
    buffers_clear(experts);
    pthread_mutex_lock(&client->comms_lock);
    list_remove(&attachment->node);
    pthread_mutex_unlock(&client->comms_lock);
    if (experts->device)
        gpu_state_clear(experts);
    if (experts->fault)
        munmap(experts->fault, (size_t)getpagesize());
    free(experts);
}

static coll_status gpu_state_create(struct coll_experts *experts, struct error *err)
{
    struct client_device *device = experts->device;
    struct coll_client *client = experts->comm->client;
    if (device_load_program(client, device, false, err))
        return err->status;
    DEVICE_GUARD(guard, device);
    pthread_mutex_lock(&client->devices_lock);
    int error = guard.error ?: gpu_program_load_experts(device->program, &device->info);
    pthread_mutex_unlock(&client->devices_lock);
    p2p_begin_watching(experts->comm);
    return device_check(device, error, "load the GPU kernels", err)
               ?: device_check(device,
                               guard.driver->host_register(experts->fault, (size_t)getpagesize(),
                                                           &experts->mapped_fault),
                               "pin memory", err);
}

static coll_status experts_set_up(struct coll_experts *experts, struct error *err)
{
    struct coll_comm *comm = experts->comm;
    void *page = mmap(NULL, (size_t)getpagesize(), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    experts->fault = page;
    if ((experts->device && gpu_state_create(experts, err)) || buffers_provide(experts, err))
        return err->status;
    pthread_mutex_lock(&comm->client->comms_lock);
    list_append(&comm->attachments, &experts->attachment.node);
    pthread_mutex_unlock(&comm->client->comms_lock);
    return COLL_OK;
}

static coll_status experts_new(struct coll_comm *comm, const coll_experts_options *given,
                               coll_experts **result, struct error *err)
{
    coll_experts_options options;
    if (options_read(&options, sizeof options, sizeof options, given, "options", err))
        return err->status;
    options.row_multiple = options.row_multiple ?: 1;
    if (options_check(&options, comm->size, err))
        return err->status;
    struct coll_experts *experts = malloc(sizeof *experts);
    if (!experts)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    *experts =
        (struct coll_experts){.attachment = {.watch = experts_watch, .destroy = experts_free},
                              .comm = comm,
                              .device = options.flags & COLL_EXPERTS_ON_HOST ? NULL : comm->device,
                              .options = options};
    list_init(&experts->attachment.node);
    if (experts_set_up(experts, err)) {
        experts_free(&experts->attachment);
        return err->status;
    }
    *result = experts;
    return COLL_OK;
}

/*
 * The driver may not let a rank map a peer's window while one of its kernels waits. So no rank goes
 * on before all have mapped all. `status` says whether this rank's is ready.
 */
static coll_status ranks_meet(struct coll_comm *comm, const char *function, coll_status status,
                              const struct error *err)
{
    if (!status)
        return coll_barrier(comm, NULL);
    comm_lock(comm);
    refusal_count(comm, COLLECTIVE_OP_QUEUE);
    comm_unlock(comm);
    return coll_comm_error(comm) ?: last_error_set(status, "%s: %s", function, err->text);
}

coll_status coll_experts_create(coll_comm *comm, const coll_experts_options *options,
                                coll_experts **experts)
{
    struct error err;
    if (!experts)
        return last_error_null(__func__, "experts");
    *experts = NULL;
    if (comm_check(comm, __func__))
        return COLL_ERR_INVALID;
    coll_status status = coll_comm_error(comm);
    if (status)
        return status;
    status = ranks_meet(comm, __func__, experts_new(comm, options, experts, &err), &err);
    if (status && *experts) {
        experts_free(&(*experts)->attachment);
        *experts = NULL;
    }
    return status;
}

coll_status coll_experts_repair(coll_experts *experts)
{
    struct error err;
    if (!experts)
        return last_error_null(__func__, "experts");
    struct coll_comm *comm = experts->comm;
    coll_status status = comm_check(comm, __func__) ?: coll_comm_error(comm);
    if (status)
        return status;
    if (experts->request_count)
        steps_run(experts, &experts->paused, &err);
    for (size_t i = 0; i < MOST_STARTED; i++)
        experts->started[i].handle = NULL;
    return ranks_meet(comm, __func__, buffers_provide(experts, &err), &err);
}

/*
 * Unmapping a peer's window waits for this rank's kernels. So none may start before all are
 * unmapped: it could wait for a peer that in turn waits until its next window is mapped here.
 */
void coll_experts_destroy(coll_experts *experts)
{
    struct error ignored;
    if (!experts || experts->comm->client->inherited)
        return;
    struct coll_comm *comm = experts->comm;
    if (experts->request_count)
        steps_run(experts, &experts->paused, &ignored);
    coll_comm_flush(comm);
    comm_lock(comm);
    if (experts->device && experts->memory)
        exports_end(comm, experts->memory);
    comm_unlock(comm);
    coll_barrier(comm, NULL);
    experts_free(&experts->attachment);
}

size_t coll_experts_handle_bytes(const coll_experts *experts)
{
    return experts ? (size_t)experts->job.size * experts->job.record_bytes : 0;
}
