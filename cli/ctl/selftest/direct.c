#include "cli/ctl/selftest/direct.h"

#include "gpu/program.h"
#include "plan/gpu/work_list.h"
#include "proto/request.h"
#include "proto/stats.h"

#include <sys/mman.h>

/* With fewer, no call would be split among workers. */
#define RANKS 3
#define ROOT 1 /* it sends to the last rank */
#define CHANNELS 2
#define SMALL_COUNT 61
#define LARGE_COUNT 150001 /* several rounds of bulk data */
#define BUFFER_BYTES ((size_t)RANKS * LARGE_COUNT * sizeof(uint32_t))
#define UNWRITTEN 0x5a5a5a5aU

/* What a rank's kernel has of a shm segment, and a copy of one buffer. */
struct rank_pages {
    struct kernel_log log;
    struct host_queue heads[1 + 2 * RANKS];
    uint32_t replay_fences[1 + 2 * RANKS];
    uint32_t words[RANKS * LARGE_COUNT];
};

struct site {
    int device;
    struct gpu_program *program;
    void *stream;
};

struct rank {
    struct site *site;
    struct device_comm *comm;
    char *inbox, *buffers[SIDE_COUNT];
    struct rank_pages *pages, *mapped;
};

struct job {
    const struct gpu_driver *driver;
    struct inbox_layout layout;
    struct site sites[2];
    uint32_t site_count;
    struct rank ranks[RANKS];
};

#define TRY(call, action)                                                                          \
    do {                                                                                           \
        int error = (call);                                                                        \
        if (error)                                                                                 \
            return gpu_error(err, job->driver, error, action);                                     \
    } while (0)

#define ENTER(site) TRY(job->driver->enter((site)->device, &(struct gpu_scope){0}), "open the GPU")

static coll_status site_open(struct job *job, struct site *site, int peer, struct error *err)
{
    struct gpu_info info;
    ENTER(site);
    TRY(job->driver->device_describe(site->device, &info), "describe the GPU");
    if (gpu_program_load(job->driver, site->device, &site->program, err))
        return err->status;
    TRY(gpu_program_load_direct(site->program, &info), "load the gpu-direct lane's kernel");
    TRY(job->driver->stream_create(&site->stream), "create a stream");
    TRY(job->driver->device_enable_peer(peer), "enable peer access");
    return COLL_OK;
}

static coll_status rank_allocate(struct job *job, struct rank *rank, struct error *err)
{
    const struct gpu_driver *driver = job->driver;
    ENTER(rank->site);
    TRY(driver->memory_alloc_coherent(inbox_bytes(&job->layout), (void **)&rank->inbox),
        "allocate");
    TRY(driver->memory_fill(rank->inbox, 0, inbox_bytes(&job->layout), rank->site->stream),
        "fill memory");
    TRY(driver->memory_alloc(sizeof *rank->comm, (void **)&rank->comm), "allocate");
    for (int side = 0; side < SIDE_COUNT; side++)
        TRY(driver->memory_alloc(BUFFER_BYTES, (void **)&rank->buffers[side]), "allocate");
    rank->pages =
        mmap(NULL, sizeof *rank->pages, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (rank->pages == MAP_FAILED)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    TRY(driver->host_register(rank->pages, sizeof *rank->pages, (void **)&rank->mapped),
        "pin host memory");
    return COLL_OK;
}

static coll_status rank_copy(struct job *job, const struct rank *rank, void *to, const void *from,
                             size_t bytes, struct error *err)
{
    ENTER(rank->site);
    TRY(job->driver->stream_copy(rank->site->stream, to, from, bytes), "copy");
    TRY(job->driver->stream_synchronize(rank->site->stream), "run the kernel");
    return COLL_OK;
}

static uint32_t input_word(uint32_t rank, uint64_t index)
{
    return (uint32_t)hash_mix((uint64_t)(rank + 1) << 32, index);
}

static coll_status rank_connect(struct job *job, uint32_t number, struct error *err)
{
    static struct device_comm image;
    struct rank *rank = &job->ranks[number];
    image = (struct device_comm){.table = {.layout = job->layout,
                                           .rank = number,
                                           .log = &rank->mapped->log,
                                           .heads = rank->mapped->heads,
                                           .replay_fences = rank->mapped->replay_fences}};
    memcpy(image.table.latency_bounds, latency_bounds, sizeof latency_bounds);
    for (uint32_t other = 0; other < RANKS; other++)
        image.table.inboxes[other] = job->ranks[other].inbox;
    for (size_t i = 0; i < ARRAY_SIZE(rank->pages->words); i++)
        rank->pages->words[i] = input_word(number, i);
    if (rank_copy(job, rank, rank->comm, &image, sizeof image, err))
        return err->status;
    return rank_copy(job, rank, rank->buffers[SIDE_INPUT], rank->pages->words, BUFFER_BYTES, err);
}

/* Blocks have one length even where they might differ, but are then given by extents. */
static void work_add(struct work_list *list, const struct job *job, uint32_t rank,
                     enum collective collective, uint64_t count)
{
    const struct collective_traits *traits = &collective_traits[collective];
    bool pair = collective == COLLECTIVE_TRANSFER, receives = rank != ROOT;
    struct signature signature = {.count = traits->counts == COUNTS_PRIVATE ? 0 : count,
                                  .root = !pair && collective_is_rooted(traits) ? ROOT : 0,
                                  .collective = collective,
                                  .dtype = COLL_UINT32,
                                  .op = COLL_SUM};
    struct extent extents[RANKS];
    struct shape shapes[SIDE_COUNT] = {{0}};
    struct device_call described, *call = &described;
    struct listed_call listed = {call, &signature, .shapes = shapes};
    plan_device_call(call, &job->layout, &signature);
    call->input = job->ranks[rank].buffers[SIDE_INPUT];
    call->output = job->ranks[rank].buffers[SIDE_OUTPUT];
    call->header[HEADER_EXTRA] = traits->counts == COUNTS_PRIVATE ? count * sizeof(uint32_t) : 0;
    for (uint32_t block = 0; block < RANKS; block++)
        extents[block] = (struct extent){block * count, count};
    for (int side = 0; traits->counts != COUNTS_UNIFORM && side < SIDE_COUNT; side++) {
        uint32_t blocks = signature_blocks(&signature, side, rank, RANKS);
        call->bytes[side] = blocks ? count * sizeof(uint32_t) : 0;
        shapes[side] = (struct shape){blocks, count, blocks > 1 ? extents : NULL};
    }
    uint32_t op_queue =
        pair ? op_queue_with(receives ? ROOT : RANKS - 1, receives) : COLLECTIVE_OP_QUEUE;
    work_list_open(list,
                   (struct device_batch){job->ranks[rank].comm, .op_queue = (uint16_t)op_queue,
                                         .peer = (uint8_t)(pair ? op_queue_peer(op_queue) : rank)});
    work_list_add(list, &listed);
    work_list_close(list, &job->layout, CHANNELS, false);
}

static coll_status site_launch(struct job *job, const struct site *site, enum collective collective,
                               uint64_t count, struct error *err)
{
    uint32_t first = collective == COLLECTIVE_TRANSFER ? ROOT : 0, ranks = 0;
    for (uint32_t rank = first; rank < RANKS; rank++)
        ranks += job->ranks[rank].site == site;
    CLEANUP(work_list_clear) struct work_list list;
    if (!work_list_init(&list, ranks, ranks, (size_t)ranks * SIDE_COUNT * RANKS))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    for (uint32_t rank = first; rank < RANKS; rank++)
        if (job->ranks[rank].site == site)
            work_add(&list, job, rank, collective, count);
    ENTER(site);
    TRY(gpu_program_run_direct(site->program, list.words, list.count, ranks, NULL, site->stream),
        "launch the kernel");
    return COLL_OK;
}

static uint32_t output_word(enum collective collective, uint32_t rank, uint64_t count,
                            uint64_t index)
{
    const struct collective_traits *traits = &collective_traits[collective];
    uint64_t block = index / count,
             at = collective_block(traits, SIDE_INPUT, rank) * count + index % count;
    if (!party_includes(traits->party[SIDE_OUTPUT], rank, ROOT) ||
        (collective == COLLECTIVE_TRANSFER && rank != RANKS - 1) ||
        (block && !traits->per_rank[SIDE_OUTPUT]))
        return UNWRITTEN;
    uint32_t sum = 0;
    for (uint32_t sender = 0; sender < RANKS; sender++)
        if (party_includes(traits->party[SIDE_INPUT], sender, ROOT) &&
            collective_block(traits, SIDE_OUTPUT, sender) == block)
            sum += input_word(sender, at);
    return sum;
}

static coll_status call_try(struct job *job, enum collective collective, uint64_t count,
                            struct error *err)
{
    size_t bytes = RANKS * count * sizeof(uint32_t);
    for (const struct rank *rank = job->ranks; rank < job->ranks + RANKS; rank++) {
        ENTER(rank->site);
        TRY(job->driver->memory_fill(rank->buffers[SIDE_OUTPUT], (uint8_t)UNWRITTEN, bytes,
                                     rank->site->stream),
            "fill memory");
    }
    for (uint32_t site = 0; site < job->site_count; site++)
        if (site_launch(job, &job->sites[site], collective, count, err))
            return err->status;
    for (uint32_t number = 0; number < RANKS; number++) {
        const struct rank *rank = &job->ranks[number];
        if (rank_copy(job, rank, rank->pages->words, rank->buffers[SIDE_OUTPUT], bytes, err))
            return err->status;
        for (uint64_t i = 0; i < RANKS * count; i++)
            if (rank->pages->words[i] != output_word(collective, number, count, i))
                return error_set(
                    err, COLL_ERR_DEVICE, "%s of %ju uint32: element %ju on rank %u is wrong",
                    collective_traits[collective].name, (uintmax_t)count, (uintmax_t)i, number);
    }
    return COLL_OK;
}

coll_status selftest_direct(const struct gpu_driver *driver, int device, int peer,
                            struct error *err)
{
    struct job job = {driver, .sites = {{.device = device}, {.device = peer}},
                      .site_count = 1 + (peer != device)};
    struct gpu_info info = {0};
    driver->device_describe(device, &info);
    job.layout = plan_inbox(&(struct gpu_machine){.size = RANKS,
                                                  .sharers = RANKS + 1 - job.site_count,
                                                  .processors = info.processors,
                                                  .most_channels = CHANNELS});
    coll_status status = COLL_OK;
    for (uint32_t site = 0; !status && site < job.site_count; site++)
        status = site_open(&job, &job.sites[site], job.sites[!site].device, err);
    for (uint32_t rank = 0; !status && rank < RANKS; rank++) {
        job.ranks[rank].site = &job.sites[rank == RANKS - 1 ? job.site_count - 1 : 0];
        status = rank_allocate(&job, &job.ranks[rank], err);
    }
    for (uint32_t rank = 0; !status && rank < RANKS; rank++)
        status = rank_connect(&job, rank, err);
    for (enum collective collective = 0; !status && collective < COLLECTIVE_COUNT; collective++) {
        bool has_data = collective != COLLECTIVE_BARRIER;
        status = call_try(&job, collective, has_data ? SMALL_COUNT : 0, err);
        if (!status && has_data)
            status = call_try(&job, collective, LARGE_COUNT, err);
    }
    driver->enter(device, &(struct gpu_scope){0});
    return status;
}
