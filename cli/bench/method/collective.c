#include "cli/bench/method/collective.h"

#include "base/program.h"

static coll_status call_allreduce(const struct bench_operation *o)
{
    return coll_allreduce(o->comm, o->send, o->recv, o->count, o->dtype, o->op, o->call);
}

static coll_status call_reduce(const struct bench_operation *o)
{
    return coll_reduce(o->comm, o->send, o->recv, o->count, o->dtype, o->op, o->root, o->call);
}

static coll_status call_broadcast(const struct bench_operation *o)
{
    return coll_broadcast(o->comm, o->send, o->recv, o->count, o->dtype, o->root, o->call);
}

static coll_status call_allgather(const struct bench_operation *o)
{
    return coll_allgather(o->comm, o->send, o->recv, o->count, o->dtype, o->call);
}

static coll_status call_reduce_scatter(const struct bench_operation *o)
{
    return coll_reduce_scatter(o->comm, o->send, o->recv, o->count, o->dtype, o->op, o->call);
}

static coll_status call_alltoall(const struct bench_operation *o)
{
    return coll_alltoall(o->comm, o->send, o->recv, o->count, o->dtype, o->call);
}

static coll_status call_gather(const struct bench_operation *o)
{
    return coll_gather(o->comm, o->send, o->recv, o->count, o->dtype, o->root, o->call);
}

static coll_status call_scatter(const struct bench_operation *o)
{
    return coll_scatter(o->comm, o->send, o->recv, o->count, o->dtype, o->root, o->call);
}

static coll_status call_allgatherv(const struct bench_operation *o)
{
    return coll_allgatherv(o->comm, o->send, o->recv, o->recv_blocks, NULL, o->dtype, o->call);
}

static coll_status call_reduce_scatterv(const struct bench_operation *o)
{
    return coll_reduce_scatterv(o->comm, o->send, o->recv, o->send_blocks, NULL, o->dtype, o->op,
                                o->call);
}

static coll_status call_alltoallv(const struct bench_operation *o)
{
    return coll_alltoallv(o->comm, o->send, o->send_blocks, NULL, o->recv, o->recv_blocks, NULL,
                          o->dtype, o->call);
}

static coll_status call_gatherv(const struct bench_operation *o)
{
    return coll_gatherv(o->comm, o->send, o->send_count, o->recv, o->recv_blocks, NULL, o->dtype,
                        o->root, o->call);
}

static coll_status call_scatterv(const struct bench_operation *o)
{
    return coll_scatterv(o->comm, o->send, o->send_blocks, NULL, o->recv, o->recv_count, o->dtype,
                         o->root, o->call);
}

static int rank_before(const struct bench_operation *o)
{
    return (o->rank + o->ranks - 1) % o->ranks;
}

static coll_status call_sendrecv(const struct bench_operation *o)
{
    coll_status status = coll_group_start();
    if (status)
        return status;
    status = coll_send(o->comm, o->send, o->count, o->dtype, (o->rank + 1) % o->ranks, o->call);
    if (!status)
        status = coll_recv(o->comm, o->recv, o->count, o->dtype, rank_before(o), o->call);
    coll_status ended = coll_group_end();
    return status ? status : ended;
}

static coll_status call_barrier(const struct bench_operation *o)
{
    return coll_barrier(o->comm, o->call);
}

#define WHOLE SHAPE_WHOLE
#define OWN SHAPE_OWN_BLOCK
#define ALL SHAPE_ALL_BLOCKS
#define TO_ROOT BENCH_TO_ROOT
#define UNEVEN BENCH_UNEVEN
#define IN_PLACE BENCH_IN_PLACE

const struct bench_collective bench_collectives[] = {
    {"allreduce", WHOLE, WHOLE, ORIGIN_REDUCTION, IN_PLACE, call_allreduce},
    {"reduce", WHOLE, WHOLE, ORIGIN_REDUCTION, IN_PLACE | TO_ROOT, call_reduce},
    {"broadcast", WHOLE, WHOLE, ORIGIN_ROOT, IN_PLACE, call_broadcast},
    {"allgather", OWN, ALL, ORIGIN_EACH_RANK, IN_PLACE, call_allgather},
    {"reduce-scatter", ALL, OWN, ORIGIN_REDUCTION, IN_PLACE, call_reduce_scatter},
    {"alltoall", ALL, ALL, ORIGIN_EACH_RANK, 0, call_alltoall},
    {"gather", OWN, ALL, ORIGIN_EACH_RANK, IN_PLACE | TO_ROOT, call_gather},
    {"scatter", ALL, OWN, ORIGIN_ROOT, IN_PLACE, call_scatter},
    {"allgatherv", OWN, ALL, ORIGIN_EACH_RANK, UNEVEN | IN_PLACE, call_allgatherv},
    {"reduce-scatterv", ALL, OWN, ORIGIN_REDUCTION, UNEVEN | IN_PLACE, call_reduce_scatterv},
    {"alltoallv", ALL, ALL, ORIGIN_EACH_RANK, UNEVEN, call_alltoallv},
    {"gatherv", OWN, ALL, ORIGIN_EACH_RANK, UNEVEN | IN_PLACE | TO_ROOT, call_gatherv},
    {"scatterv", ALL, OWN, ORIGIN_ROOT, UNEVEN | IN_PLACE, call_scatterv},
    {"sendrecv", WHOLE, WHOLE, ORIGIN_PREVIOUS_RANK, 0, call_sendrecv},
    {"barrier", SHAPE_NONE, SHAPE_NONE, ORIGIN_EACH_RANK, 0, call_barrier},
};
const size_t bench_collective_count = ARRAY_SIZE(bench_collectives);

bool bench_collective_reduces(const struct bench_collective *collective)
{
    return collective->origin == ORIGIN_REDUCTION;
}

bool bench_collective_has_root(const struct bench_collective *collective)
{
    return collective->origin == ORIGIN_ROOT || collective->flags & TO_ROOT;
}

double bench_collective_bus_factor(const struct bench_collective *collective, int ranks)
{
    double remote = (ranks - 1.0) / ranks;
    if (collective->call == call_allreduce)
        return 2 * remote;
    return collective->send == WHOLE ? 1 : remote;
}

/* Uneven blocks weigh 1, 2, 3, 1, 2, 3 and so on. This is the weight of the first few. */
static size_t weight_before(size_t block)
{
    return block / 3 * 6 + block % 3 * (block % 3 + 1) / 2;
}

/* The elements in a block of the holder's message. Only in an alltoall do holders differ. */
static size_t block_size(const struct bench_operation *o, int holder, int block)
{
    if (!(o->collective->flags & UNEVEN))
        return o->count;
    size_t rotation = o->collective->send == o->collective->recv ? 2 * (size_t)holder : 0;
    size_t index = (rotation + (size_t)block) % (size_t)o->ranks,
           all = weight_before((size_t)o->ranks);
    return o->total * weight_before(index + 1) / all - o->total * weight_before(index) / all;
}

static size_t block_offset(const struct bench_operation *o, int holder, int block)
{
    size_t offset = 0;
    for (int earlier = 0; earlier < block; earlier++)
        offset += block_size(o, holder, earlier);
    return offset;
}

static size_t buffer_count(const struct bench_operation *o, enum buffer_shape shape,
                           const size_t *blocks)
{
    if (shape != ALL)
        return shape == OWN ? blocks[o->rank] : o->total;
    size_t count = 0;
    for (int rank = 0; rank < o->ranks; rank++)
        count += blocks[rank];
    return count;
}

bool bench_operation_resize(struct bench_operation *o, uint64_t bytes)
{
    const struct bench_collective *collective = o->collective;
    size_t ranks = (size_t)o->ranks, blocks = collective->send == WHOLE ? 1 : ranks;
    o->count = max_u64(bytes > 0, bytes / coll_dtype_size(o->dtype) / blocks);
    o->total = o->count * blocks;
    if (!o->send_blocks && !(o->send_blocks = calloc(2 * ranks, sizeof(size_t))))
        return program_fail("out of memory");
    o->recv_blocks = o->send_blocks + ranks;
    for (int peer = 0; peer < o->ranks; peer++) {
        o->send_blocks[peer] = block_size(o, o->rank, peer);
        o->recv_blocks[peer] =
            collective->send == ALL ? block_size(o, peer, o->rank) : o->send_blocks[peer];
    }
    bool sends = collective->origin != ORIGIN_ROOT || o->rank == o->root;
    bool receives = !(collective->flags & TO_ROOT) || o->rank == o->root;
    o->send_count = sends ? buffer_count(o, collective->send, o->send_blocks) : 0;
    o->recv_count = receives ? buffer_count(o, collective->recv, o->recv_blocks) : 0;
    return true;
}

void bench_operation_release(struct bench_operation *o)
{
    free(o->send_blocks);
    o->send_blocks = o->recv_blocks = NULL;
}

size_t bench_operation_in_place_offset(const struct bench_operation *o, enum buffer_shape shape)
{
    return shape == OWN ? block_offset(o, o->rank, o->rank) : 0;
}

int bench_operation_span_count(const struct bench_operation *o)
{
    return !o->recv_count ? 0 : o->collective->recv == ALL ? o->ranks : 1;
}

struct pattern_span bench_operation_span(const struct bench_operation *o, int index)
{
    const int origins[] = {[ORIGIN_REDUCTION] = PATTERN_REDUCED,
                           [ORIGIN_ROOT] = o->root,
                           [ORIGIN_EACH_RANK] = index,
                           [ORIGIN_PREVIOUS_RANK] = rank_before(o)};
    const struct bench_collective *collective = o->collective;
    return (struct pattern_span){
        .rank = origins[collective->origin],
        .first = collective->send == ALL ? block_offset(o, index, o->rank) : 0,
        .count = collective->recv == ALL ? o->recv_blocks[index] : o->recv_count,
    };
}
