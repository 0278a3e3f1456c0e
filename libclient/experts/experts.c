/* Creates, repairs and destroys a struct coll_experts. */
#include "libclient/experts/experts.h"

#include "libclient/api/group.h"
#include "libclient/client/options.h"
#include "libclient/comm/failure.h"
#include "libclient/experts/buffers.h"
#include "libclient/experts/steps.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/imports.h"
#include "libclient/p2p/watch.h"

#include <sys/mman.h>

static coll_status limit_check(const char *name, size_t value, size_t most, struct error *err)
{
    if (value && value <= most)
        return COLL_OK;
    return error_set(err, value ? COLL_ERR_LIMIT : COLL_ERR_INVALID,
                     "%s is %zu, and must be from 1 to %zu", name, value, most);
}

static coll_status options_take(coll_experts_options *options, const coll_experts_options *given,
                                uint32_t ranks, struct error *err)
{
    if (options_read(options, sizeof *options, sizeof *options, given, "options", err))
        return err->status;
    options->row_multiple = options->row_multiple ?: 1;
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

static struct client_device *experts_device(const struct coll_comm *comm,
                                            const coll_experts_options *options)
{
    return options->flags & COLL_EXPERTS_ON_HOST ? NULL : comm->device;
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
    side_streams_clear(&experts->side);
    side_streams_clear(&experts->capture.side);
    if (guard.error)
        return;
    for (size_t i = 0; i < MOST_STARTED; i++)
        guard.driver->event_destroy(experts->started[i].event);
    guard.driver->event_destroy(experts->attachment.event);
    guard.driver->event_destroy(experts->capture.event);
    if (experts->mapped_fault)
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
               ?: device_check(device, guard.driver->event_create(&experts->attachment.event),
                               "create an event", err)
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

static coll_status experts_new(struct coll_comm *comm, const coll_experts_options *options,
                               coll_experts **result, struct error *err)
{
    struct coll_experts *experts = malloc(sizeof *experts);
    if (!experts)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    *experts =
        (struct coll_experts){.attachment = {.watch = experts_watch, .destroy = experts_free},
                              .comm = comm,
                              .device = experts_device(comm, options),
                              .options = *options,
                              .routing = (uint32_t)hash_mix(comm->id, clock_now())};
    list_init(&experts->attachment.node);
    if (experts_set_up(experts, err)) {
        experts_free(&experts->attachment);
        return err->status;
    }
    *result = experts;
    return COLL_OK;
}

coll_status experts_refuse(struct coll_comm *comm, const char *name, const struct error *err)
{
    comm_lock(comm);
    refusal_count(comm, COLLECTIVE_OP_QUEUE);
    comm_unlock(comm);
    return last_error_set(err->status, "%s on \"%s\": %s", name, comm->name, err->text);
}

/* The first of the two calls that set a coll_experts up. A rank that differs names itself. */
static coll_status ranks_agree(struct coll_comm *comm, const char *function,
                               const coll_experts_options *options)
{
    static const char *const names[] = {"expert_count", "top_k", "hidden", "max_tokens"};
    const uint64_t own[] = {options->expert_count, options->top_k, options->hidden,
                            options->max_tokens, experts_device(comm, options) != NULL};
    uint64_t first[ARRAY_SIZE(own)];
    struct error err = {COLL_ERR_INVALID, "it cannot be in a group"};
    if (group_is_open())
        return experts_refuse(comm, function, &err);
    coll_status status = coll_broadcast(comm, own, first, ARRAY_SIZE(own), COLL_UINT64, 0, NULL);
    if (status || !memcmp(own, first, sizeof own))
        return status;
    size_t i = 0;
    while (own[i] == first[i])
        i++;
    if (i < ARRAY_SIZE(names))
        error_format(&err, COLL_ERR_MISMATCH,
                     "its experts have %s %zu, but those of rank 0 have %zu", names[i],
                     (size_t)own[i], (size_t)first[i]);
    else
        error_format(&err, COLL_ERR_MISMATCH, "its experts are %s, but those of rank 0 are not",
                     own[i] ? "on a GPU" : "in host memory");
    comm_fail(comm, &err);
    return last_error_publish(&err);
}

/*
 * The second. The driver may not let a rank map a peer's window while one of its kernels waits. So
 * no rank goes on before all have mapped all. `status` says whether this rank's is ready.
 */
static coll_status ranks_meet(struct coll_comm *comm, const char *function, coll_status status,
                              const struct error *err)
{
    return !status ? coll_barrier(comm, NULL)
                   : coll_comm_error(comm) ?: experts_refuse(comm, function, err);
}

coll_status coll_experts_create(coll_comm *comm, const coll_experts_options *given,
                                coll_experts **experts)
{
    struct error err;
    coll_experts_options options;
    if (!experts)
        return last_error_null(__func__, "experts");
    *experts = NULL;
    if (comm_check(comm, __func__))
        return COLL_ERR_INVALID;
    if (options_take(&options, given, comm->size, &err))
        return experts_refuse(comm, __func__, &err);
    coll_status status =
        ranks_agree(comm, __func__, &options)
            ?: ranks_meet(comm, __func__, experts_new(comm, &options, experts, &err), &err);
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
    if (status || (status = ranks_agree(comm, __func__, &experts->options)))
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
    comm_lock(comm);
    if (experts->device && comm->p2p)
        imports_await(comm);
    comm_unlock(comm);
    coll_barrier(comm, NULL); /* So no peer maps the memory any more. */
    experts_free(&experts->attachment);
}

size_t coll_experts_handle_bytes(const coll_experts *experts)
{
    return experts ? (size_t)experts->job.size * experts->job.record_bytes : 0;
}
