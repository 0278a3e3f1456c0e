#include "libclient/experts/arguments.h"

#include "kernels/describe.h"
#include "libclient/api/group.h"
#include "libclient/client/options.h"

struct buffer_argument {
    const char *name;
    const void *start;
    uint64_t bytes; /* 0 if the call does not touch it */
    uint32_t alignment;
    bool is_result;
};

static coll_status buffer_locate(const struct coll_experts *experts,
                                 const struct buffer_argument *buffer, struct error *err)
{
    const struct gpu_driver *driver = gpu_driver_in_use();
    struct gpu_pointer where = {0};
    if (driver)
        driver->pointer_describe(buffer->start, &where);
    bool on_gpu = where.memory == GPU_MEMORY_DEVICE || where.memory == GPU_MEMORY_MANAGED;
    if (!experts->device)
        return on_gpu ? error_set(err, COLL_ERR_INVALID, "%s is not in host memory", buffer->name)
                      : COLL_OK;
    if (!on_gpu || where.device != experts->device->ordinal)
        return error_set(err, COLL_ERR_INVALID, "%s is not on device %d", buffer->name,
                         experts->device->ordinal);
    size_t room = (size_t)(where.base + where.bytes - (const char *)buffer->start);
    if (driver->vendor == GPU_CUDA && buffer->bytes > room) /* HIP may know only one range of it. */
        return error_set(err, COLL_ERR_INVALID,
                         "%s needs %zu bytes, but its allocation ends after %zu", buffer->name,
                         (size_t)buffer->bytes, room);
    return COLL_OK;
}

static bool buffers_collide(const struct buffer_argument *a, const struct buffer_argument *b)
{
    uintptr_t first = (uintptr_t)a->start, second = (uintptr_t)b->start;
    return (a->is_result || b->is_result) &&
           max_u64(first, second) < min_u64(first + a->bytes, second + b->bytes);
}

static coll_status buffers_read(const struct coll_experts *experts,
                                const struct buffer_argument buffers[CALLER_BUFFERS],
                                struct experts_job *job, struct error *err)
{
    for (const struct buffer_argument *buffer = buffers; buffer < buffers + CALLER_BUFFERS;
         buffer++) {
        if (!buffer->bytes)
            continue;
        if (!buffer->start)
            return error_set(err, COLL_ERR_INVALID, "%s is NULL", buffer->name);
        if ((uintptr_t)buffer->start % buffer->alignment)
            return error_set(err, COLL_ERR_INVALID, "%s is not at a multiple of %u", buffer->name,
                             buffer->alignment);
        for (const struct buffer_argument *other = buffers; other < buffer; other++)
            if (buffers_collide(buffer, other))
                return error_set(err, COLL_ERR_INVALID, "%s and %s overlap", other->name,
                                 buffer->name);
        if (buffer_locate(experts, buffer, err))
            return err->status;
        job->at[buffer - buffers] = (char *)buffer->start;
        job->result_bytes[buffer - buffers] = buffer->is_result ? buffer->bytes : 0;
    }
    return COLL_OK;
}

static coll_status rows_read(struct experts_job *job, coll_dtype dtype, size_t smallest,
                             size_t row_capacity, struct error *err)
{
    if ((unsigned)dtype >= DTYPE_COUNT || !dtype_is_float(dtype) || dtype == COLL_FLOAT64 ||
        dtype_size(dtype) < smallest)
        return error_set(err, COLL_ERR_INVALID, "dtype must be float32, float16%s",
                         smallest > 1 ? " or bfloat16" : ", bfloat16 or a float8");
    if (row_capacity > INT32_MAX)
        return error_set(err, COLL_ERR_INVALID, "row_capacity is %zu, and may be at most %d",
                         row_capacity, INT32_MAX);
    job->terms[TERM_DTYPE] = dtype;
    job->format = (u8)job_format(&(struct reduce_job){.dtype = dtype});
    job->row_bytes = job->terms[TERM_HIDDEN] * (u32)dtype_size(dtype);
    job->row_capacity = (u32)row_capacity;
    return COLL_OK;
}

static coll_status scales_read(struct experts_job *job, size_t count, struct error *err)
{
    uint64_t values = round_up(job->row_bytes, SLOT_ALIGNMENT);
    uint64_t most = (round_up(job->terms[TERM_HIDDEN] * sizeof(float), SLOT_ALIGNMENT) - values) /
                    sizeof(float);
    if (count > most)
        return error_set(err, COLL_ERR_INVALID,
                         "scale_count is %zu, but such a token has room for %zu", count,
                         (size_t)most);
    job->terms[TERM_SCALE_COUNT] = (u32)count;
    job->slot_bytes = (u32)round_up(values + count * sizeof(float), SLOT_ALIGNMENT);
    return COLL_OK;
}

static coll_status args_read(void *args, size_t size, const void *given, struct error *err)
{
    return given ? options_read(args, size, size, given, "args", err)
                 : error_set(err, COLL_ERR_INVALID, "args is NULL");
}

coll_status dispatch_read(const struct coll_experts *experts, const void *given,
                          struct experts_job *job, struct experts_request *request,
                          struct error *err)
{
    coll_dispatch_args args;
    if (args_read(&args, sizeof args, given, err) ||
        rows_read(job, args.dtype, 1, args.row_capacity, err) ||
        scales_read(job, args.scale_count, err))
        return err->status;
    if (args.flags & ~(COLL_SEND_ONLY | COLL_REUSE_ROUTING) || args.reserved)
        return error_set(err, COLL_ERR_INVALID, "args->flags %#x or ->reserved is unknown",
                         args.flags);
    *request = (struct experts_request){args.flags, args.token_count};
    job->routes = !(args.flags & COLL_REUSE_ROUTING);
    job->wide_ids = args.id_dtype == COLL_INT64;
    if (job->routes && !job->wide_ids && args.id_dtype != COLL_INT32)
        return error_set(err, COLL_ERR_INVALID, "id_dtype must be int32 or int64");
    uint64_t tokens = min_u64(args.token_count, job->terms[TERM_MAX_TOKENS]),
             rows = args.row_capacity;
    uint64_t scales = args.scale_count * sizeof(float);
    uint32_t element = (uint32_t)dtype_size(args.dtype), id = job->wide_ids ? 8 : 4;
    const struct buffer_argument buffers[CALLER_BUFFERS] = {
        [AT_IDS] = {"ids", args.ids, job->routes ? tokens * job->terms[TERM_TOP_K] * id : 0, id,
                    false},
        [AT_TOKENS] = {"tokens", args.tokens, tokens * job->row_bytes, element, false},
        [AT_TOKEN_SCALES] = {"scales", args.scales, tokens * scales, 4, false},
        [AT_ROWS] = {"rows", args.rows, rows * job->row_bytes, element, true},
        [AT_ROW_SCALES] = {"row_scales", args.row_scales, rows * scales, 4, true},
        [AT_COUNTS] = {"counts", args.counts, args.counts ? job->own_experts * 4 : 0, 4, true},
        [AT_ORIGINS] = {"origins", args.origins, args.origins ? rows * 4 : 0, 4, true},
        [AT_HANDLE] = {"handle", args.handle, coll_experts_handle_bytes(experts), 16, job->routes}};
    return buffers_read(experts, buffers, job, err);
}

coll_status combine_read(const struct coll_experts *experts, const void *given,
                         struct experts_job *job, struct experts_request *request,
                         struct error *err)
{
    coll_combine_args args;
    if (args_read(&args, sizeof args, given, err) ||
        rows_read(job, args.dtype, 2, args.row_capacity, err))
        return err->status;
    if (args.flags & ~COLL_SEND_ONLY)
        return error_set(err, COLL_ERR_INVALID, "args->flags %#x is unknown", args.flags);
    *request = (struct experts_request){args.flags, args.token_count};
    job->terms[TERM_COMBINES] = true;
    job->slot_bytes =
        (u32)round_up(job->wide_partials ? job->terms[TERM_HIDDEN] * sizeof(float) : job->row_bytes,
                      SLOT_ALIGNMENT);
    uint64_t tokens = min_u64(args.token_count, job->terms[TERM_MAX_TOKENS]);
    uint32_t element = (uint32_t)dtype_size(args.dtype);
    const struct buffer_argument buffers[CALLER_BUFFERS] = {
        [AT_WEIGHTS] = {"weights", args.weights,
                        args.weights ? tokens * job->terms[TERM_TOP_K] * 4 : 0, 4, false},
        [AT_TOKENS] = {"tokens", args.tokens, tokens * job->row_bytes, element, true},
        [AT_ROWS] = {"rows", args.rows, args.row_capacity * job->row_bytes, element, false},
        [AT_HANDLE] = {"handle", args.handle, coll_experts_handle_bytes(experts), 16, false}};
    return buffers_read(experts, buffers, job, err);
}

coll_status call_read(const struct coll_experts *experts, const coll_call *given, coll_call *call,
                      struct error *err)
{
    if (options_read(call, sizeof *call, offsetof(coll_call, factor) + sizeof(void *), given,
                     "call", err))
        return err->status;
    call->size = sizeof *call;
    bool on_stream = call->flags & COLL_ON_STREAM;
    if (call->flags & ~COLL_ON_STREAM || call->reserved)
        return error_set(err, COLL_ERR_INVALID, "call->flags %#x or ->reserved is unknown",
                         call->flags);
    if (call->request || group_is_open())
        return error_set(err, COLL_ERR_INVALID,
                         "it takes no request and no group: use COLL_SEND_ONLY");
    if (call->stream && !on_stream)
        return error_set(err, COLL_ERR_INVALID, "call->stream needs the flag COLL_ON_STREAM");
    if (on_stream && !experts->device && gpu_driver_in_use())
        return error_set(err, COLL_ERR_INVALID, "tokens in host memory cannot go on a stream");
    if (!on_stream && experts->device && !comm_poisons(experts->comm))
        return error_set(err, COLL_ERR_INVALID, "with COLL_HOLD_STREAMS, it needs a stream");
    return COLL_OK;
}
