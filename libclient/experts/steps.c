#include "libclient/experts/steps.h"

#include "kernels/cpu/cpu.h"
#include "libclient/api/operations.h"
#include "libclient/comm/failure.h"
#include "libclient/experts/buffers.h"

#define MOST_LANES 256
#define LANE_BYTES 64 /* that a thread has in flight */
/* Threads that keep a GPU's memory busy. With fewer tokens, more warps share each. */
#define BUSY_THREADS (64 * 1024)
#define MOST_THREADS (1U << 26)
#define LAYOUT_THREADS (4 * EXPERTS_BLOCK_THREADS)

static void term_describe(struct experts_fault fault, struct error *err)
{
    static const char *const names[TERM_COUNT] = {[TERM_EXPERTS] = "expert_count",
                                                  [TERM_TOP_K] = "top_k",
                                                  [TERM_HIDDEN] = "hidden",
                                                  [TERM_MAX_TOKENS] = "max_tokens",
                                                  [TERM_SCALE_COUNT] = "scale_count"};
    if (fault.where == TERM_COMBINES)
        error_format(err, COLL_ERR_MISMATCH, "it called %s, but rank 0 did not",
                     fault.found ? "combine" : "dispatch");
    else if (fault.where == TERM_ON_GPU)
        error_format(err, COLL_ERR_MISMATCH, "its tokens are %s, but those of rank 0 are not",
                     fault.found ? "on a GPU" : "in host memory");
    else if (fault.where == TERM_DTYPE)
        error_format(err, COLL_ERR_MISMATCH, "its tokens are %s, but those of rank 0 are %s",
                     dtype_name((unsigned)fault.found),
                     dtype_name((unsigned)fault.allowed) ?: "unknown");
    else if (fault.where == TERM_ROUTING)
        error_format(err, COLL_ERR_MISMATCH,
                     "its handle is not from the same dispatch as rank 0's");
    else
        error_format(err, COLL_ERR_MISMATCH,
                     "its experts have %s %lld, but those of rank 0 have %lld", names[fault.where],
                     (long long)fault.found, (long long)fault.allowed);
}

static void fault_describe(struct experts_fault fault, struct error *err)
{
    long long found = fault.found, allowed = fault.allowed;
    if (fault.kind == FAULT_ID)
        error_format(err, COLL_ERR_INVALID,
                     "its token %u has the expert id %lld, which is neither -1 nor from 0 to %lld",
                     fault.where, found, allowed - 1);
    else if (fault.kind == FAULT_ROWS)
        error_format(err, COLL_ERR_LIMIT,
                     "its experts have %lld rows with their padding, but row_capacity is %lld",
                     found, allowed);
    else if (fault.kind == FAULT_HANDLE)
        error_format(err, COLL_ERR_INVALID, "its handle is not from a dispatch of these experts");
    else if (fault.kind == FAULT_TOKEN_COUNT)
        error_format(err, COLL_ERR_INVALID, "it passed %lld tokens with the handle of %lld", found,
                     allowed);
    else
        term_describe(fault, err);
}

void fault_report(struct coll_experts *experts)
{
    struct error err;
    uint32_t kind = __atomic_load_n(&experts->fault->kind, __ATOMIC_ACQUIRE);
    if (!kind || shm_halted(&experts->comm->shm))
        return;
    const struct experts_fault *fault = experts->fault;
    fault_describe((struct experts_fault){fault->found, fault->allowed, fault->where, kind}, &err);
    comm_report_failure(experts->comm, "failed: ", &err);
}

static coll_status kernel_run(struct coll_experts *experts, struct experts_run *run,
                              enum experts_kernel kernel, uint64_t threads, struct error *err)
{
    if (experts->device) {
        run->job.threads =
            threads == EXPERTS_WARP
                ? EXPERTS_WARP
                : (u32)min_u64(round_up(threads, EXPERTS_BLOCK_THREADS), MOST_THREADS);
        return device_check(
            experts->device,
            gpu_program_run_experts(experts->device->program, kernel, &run->job, run->call.stream),
            "launch a kernel", err);
    }
    experts_on_cpu(kernel, &run->job);
    if (!experts->fault->kind)
        return COLL_OK;
    fault_describe(*experts->fault, err);
    experts->fault->kind = FAULT_NONE;
    return err->status;
}

static coll_status called(coll_status status, struct error *err)
{
    if (status)
        *err = *last_error_of_thread();
    return status;
}

/* --- The allgather --- */

static coll_status record_make(struct coll_experts *experts, struct experts_run *run,
                               struct error *err)
{
    const struct experts_job *job = &run->job;
    uint64_t counts = (uint64_t)job_segments(job) * job_keys(job);
    if (!job->routes)
        return kernel_run(
            experts, run, KERNEL_colld_experts_note,
            (job->terms[TERM_COMBINES] ? job_entries(job) : 0) + EXPERTS_BLOCK_THREADS, err);
    return kernel_run(experts, run, KERNEL_colld_experts_count, counts + EXPERTS_BLOCK_THREADS, err)
               ?: kernel_run(experts, run, KERNEL_colld_experts_record,
                             max_u64(counts, job_entries(job)), err);
}

static coll_status step_gather(struct coll_experts *experts, struct experts_run *run,
                               struct error *err)
{
    struct experts_job *job = &run->job;
    if (record_make(experts, run, err) ||
        called(coll_allgather(experts->comm, job_header(job, job->rank), job_header(job, 0),
                              job->routes ? job->record_bytes : job->note_bytes, COLL_UINT8,
                              &run->call),
               err) ||
        kernel_run(experts, run, KERNEL_colld_experts_layout,
                   LAYOUT_THREADS + (job->at[AT_ORIGINS] ? job->row_capacity / 4 : 0), err) ||
        kernel_run(experts, run, KERNEL_colld_experts_starts,
                   round_up(job->own_experts, EXPERTS_BLOCK_THREADS), err))
        return err->status;
    if (experts->device || !job->exports || ((struct experts_flags *)job->at[AT_FLAGS])->spoiled)
        return COLL_OK;
    return buffers_map_windows(experts, job, err);
}

/* --- Forks --- */

/* `busy` is about how many of the items pass the fork. */
static coll_status fork_run(struct coll_experts *experts, struct experts_run *run, enum fork fork,
                            uint32_t items, uint64_t busy, struct error *err)
{
    struct experts_job *job = &run->job;
    uint64_t lanes = min_u64(BUSY_THREADS / max_u64(busy, 1), job->row_bytes / LANE_BYTES);
    job->fork = fork;
    job->items = items;
    job->lanes = (u32)min_u64(round_up(max_u64(lanes, 1), EXPERTS_WARP), MOST_LANES);
    if (!items)
        return COLL_OK;
    return kernel_run(experts, run,
                      job->terms[TERM_COMBINES] ? KERNEL_colld_experts_sum
                                                : KERNEL_colld_experts_spread,
                      (uint64_t)items * job->lanes, err);
}

static coll_status step_source(struct coll_experts *experts, struct experts_run *run,
                               struct error *err)
{
    return fork_run(experts, run, FORK_SOURCE, run->job.token_count, run->job.token_count, err);
}

static coll_status step_relay(struct coll_experts *experts, struct experts_run *run,
                              struct error *err)
{
    const struct experts_job *job = &run->job;
    uint32_t sources = job->first_link[LINK_KINDS] - job->first_link[LINK_FROM_SOURCE];
    uint32_t tokens = job->terms[TERM_MAX_TOKENS];
    return fork_run(experts, run, FORK_RELAY, sources * tokens,
                    min_u64(sources, job->terms[TERM_TOP_K]) * tokens, err);
}

static coll_status step_experts(struct coll_experts *experts, struct experts_run *run,
                                struct error *err)
{
    const struct experts_job *job = &run->job;
    uint32_t tokens = job->terms[TERM_MAX_TOKENS];
    bool pads = !job->terms[TERM_COMBINES] && job->row_multiple > 1;
    return fork_run(experts, run, FORK_EXPERTS,
                    job->size * tokens + (pads ? job->own_experts * job->row_multiple : 0),
                    min_u64(job->size, job->terms[TERM_TOP_K]) * tokens, err);
}

/* --- Exchanges --- */

static coll_call call_next(struct coll_experts *experts, const struct experts_run *run)
{
    coll_call call = run->call;
    if (run->pauses) {
        call.request = &experts->requests[experts->request_count++];
        *call.request = NULL;
    }
    return call;
}

static void link_transfer(struct coll_experts *experts, const struct experts_run *run,
                          uint32_t number, bool receives, bool empty)
{
    const struct experts_job *job = &run->job;
    struct experts_link link = experts->links[number];
    const uint64_t *length = (const uint64_t *)job->at[AT_LENGTHS] + number;
    /* An empty transfer to itself makes a lone member pause at the same step as the others. */
    if (link.rank == job->rank && !(empty && run->pauses))
        return;
    coll_call call = call_next(experts, run);
    if (empty)
        transfer_measured(experts->comm, NULL, 0, NULL, link.rank, receives, &call);
    else
        transfer_measured(experts->comm, link_memory(job, number, !receives),
                          experts->device ? (uint64_t)link.slots * job->slot_bytes : *length,
                          experts->device ? length : NULL, link.rank, receives, &call);
}

/* A dispatch sends on the links of kind `down`, and receives on those of the next. */
static coll_status links_exchange(struct coll_experts *experts, const struct experts_run *run,
                                  enum link_kind down, bool empty, struct error *err)
{
    const u32 *first = &run->job.first_link[down];
    coll_group_start();
    for (uint32_t number = first[0]; number < first[2]; number++)
        link_transfer(experts, run, number, (number >= first[1]) != run->job.terms[TERM_COMBINES],
                      empty);
    return called(coll_group_end(), err);
}

static coll_status members_meet(struct coll_experts *experts, const struct experts_run *run,
                                struct error *err)
{
    if (run->job.nodes > 1)
        return links_exchange(experts, run, LINK_TO_MEMBER, true, err);
    coll_call call = call_next(experts, run);
    return called(coll_barrier(experts->comm, &call), err);
}

static coll_status step_network(struct coll_experts *experts, struct experts_run *run,
                                struct error *err)
{
    return links_exchange(experts, run, LINK_TO_RELAY, false, err);
}

static coll_status step_members(struct coll_experts *experts, struct experts_run *run,
                                struct error *err)
{
    return run->job.exports || run->job.members == 1
               ? members_meet(experts, run, err)
               : links_exchange(experts, run, LINK_TO_MEMBER, false, err);
}

/*
 * No window may be freed while a peer reads it. A host's is also emptied when its owner dies, so a
 * second meeting shows that the owner lived until all had read.
 */
static coll_status step_let_go(struct coll_experts *experts, struct experts_run *run,
                               struct error *err)
{
    if (!run->job.exports)
        return COLL_OK;
    return members_meet(experts, run, err)
               ?: experts->device ? COLL_OK
                                  : members_meet(experts, run, err);
}

/* --- A call --- */

typedef coll_status step_function(struct coll_experts *, struct experts_run *, struct error *);

#define STEPS 7

static step_function *const steps[2][STEPS] = {
    {step_gather, step_source, step_network, step_relay, step_members, step_experts, step_let_go},
    {step_gather, step_experts, step_members, step_relay, step_network, step_source, step_let_go}};

static coll_status requests_wait(struct coll_experts *experts, struct error *err)
{
    coll_status status = COLL_OK;
    while (experts->request_count) {
        coll_request *request = experts->requests[--experts->request_count];
        if (request && coll_request_wait(request) && !status)
            status = (*err = *last_error_of_thread()).status;
    }
    return status;
}

coll_status steps_run(struct coll_experts *experts, struct experts_run *run, struct error *err)
{
    struct error ignored;
    coll_status status = requests_wait(experts, err);
    bool repaired = experts->comm_id != experts->comm->id; /* since it paused */
    if (repaired && !status)
        status = error_set(err, COLL_ERR_ABORTED, "the communicator was repaired in mid-call");
    while (!status && run->next < STEPS && !experts->request_count)
        status = steps[run->job.terms[TERM_COMBINES]][run->next++](experts, run, err);
    run->pauses = false;
    if (status) {
        status = repaired ? status : comm_fail(experts->comm, err);
        requests_wait(experts, &ignored);
    }
    if ((!status && !experts->device) || !comm_poisons(experts->comm))
        return status;
    if (kernel_run(experts, run, KERNEL_colld_experts_poison, EXPERTS_WARP,
                   status ? &ignored : err) &&
        !status)
        return comm_fail(experts->comm, err);
    return status;
}
