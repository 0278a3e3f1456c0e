#include "libclient/experts/buffers.h"

#include "libclient/memory/memory.h"
#include "libclient/p2p/exports.h"

#define BUFFER_ALIGNMENT 256
/* A thread walks one segment, and adds up the counts of those before it. Both should be short. */
#define SEGMENTS 64
#define MOST_SEGMENT_TOKENS 16

/* A source's relay has its member number where it can, so a token stays on one rail. */
static struct rank_place rank_place(const struct coll_comm *comm, uint32_t rank)
{
    if (comm->nodes == 1)
        return (struct rank_place){0, (u16)rank, (u16)rank, 0};
    uint32_t member = comm->placement.member_of[rank];
    return (struct rank_place){(u16)comm->placement.node_of[rank], (u16)member,
                               (u16)(member % comm->shm.members), 0};
}

static uint32_t sources_held(const struct coll_experts *experts, uint32_t member)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < experts->comm->size; rank++)
        count += experts->places[rank].holder == member;
    return count;
}

static void links_list(struct coll_experts *experts)
{
    const struct coll_comm *comm = experts->comm;
    struct experts_job *job = &experts->job;
    struct experts_link *links = experts->links;
    uint32_t count = 0, tokens = (uint32_t)experts->options.max_tokens;
    for (uint32_t member = 0; member < job->members; member++)
        links[count++] = (struct experts_link){comm->local_ranks[member],
                                               sources_held(experts, job->member) * tokens};
    job->first_link[LINK_FROM_MEMBER] = count;
    for (uint32_t member = 0; member < job->members; member++)
        links[count++] = (struct experts_link){comm->local_ranks[member],
                                               sources_held(experts, member) * tokens};
    job->first_link[LINK_TO_RELAY] = count;
    for (uint32_t node = 0; node < job->nodes; node++)
        if (node != job->node)
            links[count++] = (struct experts_link){
                placement_ranks(&comm->placement,
                                node)[job->member % placement_members(&comm->placement, node)],
                tokens};
    job->first_link[LINK_FROM_SOURCE] = count;
    for (uint32_t rank = 0; rank < job->size; rank++)
        if (experts->places[rank].node != job->node && experts->places[rank].holder == job->member)
            links[count++] = (struct experts_link){rank, tokens};
    job->first_link[LINK_KINDS] = count;
}

/* How many windows each member may have mapped, or 0 if they are sent. All members agree. */
static uint32_t exports_per_member(const struct coll_experts *experts)
{
    const struct coll_comm *comm = experts->comm;
    if (experts->device)
        return comm->p2p && comm->p2p->uses_exports ? KERNEL_EXPORTS : 0;
    return comm->direct && comm->shm.members > 1;
}

static void job_describe(struct coll_experts *experts)
{
    const struct coll_comm *comm = experts->comm;
    const coll_experts_options *options = &experts->options;
    struct experts_job *job = &experts->job;
    *job = (struct experts_job){
        .terms = {[TERM_ON_GPU] = experts->device != NULL,
                  [TERM_EXPERTS] = (u32)options->expert_count,
                  [TERM_TOP_K] = (u32)options->top_k,
                  [TERM_HIDDEN] = (u32)options->hidden,
                  [TERM_MAX_TOKENS] = (u32)options->max_tokens},
        .rank = comm->rank,
        .size = comm->size,
        .node = experts->places[comm->rank].node,
        .nodes = comm->nodes,
        .member = comm->member,
        .members = comm->shm.members,
        .exports = exports_per_member(experts),
        .own_experts = (u32)options->expert_count / comm->size,
        .segment_tokens =
            (u32)min_u64(divide_up(options->max_tokens, SEGMENTS), MOST_SEGMENT_TOKENS),
        .row_multiple = (u32)options->row_multiple,
        .wide_partials = !flags_allow_narrow_partials(comm->params.options.flags)};
    size_t header = sizeof(struct experts_header), entries = job_entries(job);
    /* It has room for as many nodes as ranks, so a handle's size outlasts a repair. */
    size_t counts = (options->expert_count + 2 * (size_t)comm->size) * sizeof(u32);
    job->record_bytes =
        (u32)round_up(header + entries * sizeof(struct experts_entry) + counts, header);
    job->note_bytes = (u32)round_up(header + entries * sizeof(float), header);
    job->network_bytes =
        round_up(options->max_tokens * round_up(options->hidden * sizeof(float), SLOT_ALIGNMENT),
                 BUFFER_ALIGNMENT);
    job->member_bytes = sources_held(experts, 0) * job->network_bytes;
}

/* The window comes first, where its peers look for it. */
static coll_status memory_allocate(struct coll_experts *experts, struct error *err)
{
    struct experts_job *job = &experts->job;
    uint64_t links = job->first_link[LINK_KINDS], size = job->size;
    uint64_t window = job->members * job->member_bytes, end = window;
    const uint64_t bytes[EXPERTS_BUFFERS] = {
        [AT_PLACES] = size * sizeof *experts->places,
        [AT_LINKS] = links * sizeof *experts->links,
        [AT_LENGTHS] = links * sizeof(u64),
        [AT_FLAGS] = sizeof(struct experts_flags),
        [AT_SEGMENTS] = (uint64_t)job_segments(job) * job_keys(job) * sizeof(u32),
        [AT_FIRST_SLOTS] = size * job->members * sizeof(u32),
        [AT_FIRST_ROWS] = (size + 1) * job->own_experts * sizeof(u32),
        [AT_PADDED_ROWS] = job->own_experts * sizeof(u32),
        [AT_STARTS] = job->own_experts * sizeof(u32),
        [AT_NOTES] = size * job->note_bytes,
        [AT_LANDING] = job->exports || job->members == 1 ? 0 : window,
        [AT_NETWORK] = (links - job->first_link[LINK_TO_RELAY]) * job->network_bytes,
        [AT_PEERS] = experts->device ? 0 : job->members * sizeof(u64)};
    uint64_t offsets[EXPERTS_BUFFERS];
    for (size_t i = 0; i < EXPERTS_BUFFERS; end += round_up(bytes[i++], BUFFER_ALIGNMENT))
        offsets[i] = end;
    if (experts->device && job->exports)
        end = round_up(end, GPU_PAGE_BYTES);
    /* Peers use it unasked, so they must not unmap it before their kernels have ended. */
    if (memory_alloc(experts->comm->client, end, experts->device, false, (void **)&experts->memory,
                     err))
        return err->status;
    for (size_t i = 0; i < EXPERTS_BUFFERS; i++)
        job->at[i] = bytes[i] ? experts->memory + offsets[i] : NULL;
    job->at[AT_WINDOW] = experts->memory;
    return COLL_OK;
}

static bool table_upload(const struct coll_experts *experts, enum experts_buffer buffer,
                         const void *table, size_t bytes)
{
    if (experts->device)
        return p2p_copy(experts->comm, experts->job.at[buffer], table, bytes);
    memcpy(experts->job.at[buffer], table, bytes);
    return true;
}

static coll_status buffers_create(struct coll_experts *experts, struct error *err)
{
    const struct coll_comm *comm = experts->comm;
    size_t most_links = 2 * (size_t)comm->shm.members + comm->nodes + comm->size;
    experts->places = calloc(comm->size, sizeof *experts->places);
    experts->links = calloc(most_links, sizeof *experts->links);
    experts->requests = calloc(most_links, sizeof(coll_request *));
    experts->windows = calloc(comm->shm.members, sizeof(struct mapping *));
    if (!experts->places || !experts->links || !experts->requests || !experts->windows)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    u16 held[MAX_LOCAL_RANKS] = {0};
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        experts->places[rank] = rank_place(comm, rank);
        experts->places[rank].held = held[experts->places[rank].holder]++;
    }
    job_describe(experts);
    links_list(experts);
    if (memory_allocate(experts, err))
        return err->status;
    if (!table_upload(experts, AT_PLACES, experts->places, comm->size * sizeof *experts->places) ||
        !table_upload(experts, AT_LINKS, experts->links,
                      experts->job.first_link[LINK_KINDS] * sizeof *experts->links))
        return error_set(err, COLL_ERR_DEVICE, "cannot copy to the GPU");
    return COLL_OK;
}

/* Graphs name GPU memory, and a repair lets them live only if this holds. Host memory may have been
 * revoked. */
static bool buffers_outlast_repair(const struct coll_experts *experts)
{
    if (!experts->memory || (!experts->device && experts->comm_id != experts->comm->id) ||
        experts->job.exports != exports_per_member(experts))
        return false;
    for (uint32_t rank = 0; rank < experts->comm->size; rank++)
        if (experts->places[rank].node != rank_place(experts->comm, rank).node)
            return false;
    return true;
}

static coll_status window_show(struct coll_experts *experts, struct error *err)
{
    struct coll_comm *comm = experts->comm;
    struct experts_job *job = &experts->job;
    struct allocation allocation;
    uint64_t number = 0;
    job->measures = !experts->device || (comm->device_comm && comm->has_kernel_transfers);
    if (!job->exports)
        return COLL_OK;
    if (!experts->device) {
        job->window =
            memory_find_host(comm->client, experts->memory, &allocation) ? allocation.region : 0;
        return COLL_OK;
    }
    comm_lock(comm);
    coll_status status = exports_keep(comm, experts->memory, &number, err);
    comm_unlock(comm);
    job->window = number;
    job->at[AT_PEERS] = (char *)comm->device_comm->imports;
    return status;
}

coll_status buffers_provide(struct coll_experts *experts, struct error *err)
{
    bool kept = buffers_outlast_repair(experts);
    if (!kept)
        buffers_clear(experts);
    if ((!kept && buffers_create(experts, err)) || window_show(experts, err)) {
        if (!kept)
            buffers_clear(experts);
        return err->status;
    }
    experts->comm_id = experts->comm->id;
    return COLL_OK;
}

void buffers_clear(struct coll_experts *experts)
{
    struct coll_comm *comm = experts->comm;
    bool mapped = experts->windows && experts->comm_id == comm->id; /* A repair unmaps them. */
    comm_lock(comm);
    for (uint32_t member = 0; mapped && member < comm->shm.members; member++)
        mapping_let_go(comm, experts->windows[member]);
    comm_unlock(comm);
    coll_mem_free(comm->client, experts->memory);
    free(experts->places);
    free(experts->links);
    free(experts->requests);
    free(experts->windows);
    experts->memory = NULL;
    experts->places = NULL;
    experts->links = NULL;
    experts->requests = NULL;
    experts->windows = NULL;
}

coll_status buffers_map_windows(struct coll_experts *experts, const struct experts_job *job,
                                struct error *err)
{
    struct coll_comm *comm = experts->comm;
    coll_status status = COLL_OK;
    comm_lock(comm);
    for (uint32_t member = 0; !status && member < job->members; member++) {
        struct mapping **window = &experts->windows[member];
        if (member != job->member &&
            !(status = mapping_await(
                  comm, member, job_header(job, comm->local_ranks[member])->window, window, err)))
            ((u64 *)job->at[AT_PEERS])[member] = (uintptr_t)(*window)->memory.base;
    }
    comm_unlock(comm);
    return status;
}
