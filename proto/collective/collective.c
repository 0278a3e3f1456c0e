#include "proto/collective/collective.h"

#include "base/text.h"

#define NONE PARTY_NONE
#define ALL PARTY_ALL
#define ROOT PARTY_ROOT

const struct collective_traits collective_traits[COLLECTIVE_COUNT] = {
    [COLLECTIVE_BARRIER] = {"barrier", {NONE, NONE}, {0, 0}, false, COUNTS_UNIFORM},
    [COLLECTIVE_ALLREDUCE] = {"allreduce", {ALL, ALL}, {0, 0}, true, COUNTS_UNIFORM},
    [COLLECTIVE_REDUCE] = {"reduce", {ALL, ROOT}, {0, 0}, true, COUNTS_UNIFORM},
    [COLLECTIVE_BROADCAST] = {"broadcast", {ROOT, ALL}, {0, 0}, false, COUNTS_UNIFORM},
    [COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", {ALL, ALL}, {1, 0}, true, COUNTS_UNIFORM},
    [COLLECTIVE_ALLGATHER] = {"allgather", {ALL, ALL}, {0, 1}, false, COUNTS_UNIFORM},
    [COLLECTIVE_GATHER] = {"gather", {ALL, ROOT}, {0, 1}, false, COUNTS_UNIFORM},
    [COLLECTIVE_SCATTER] = {"scatter", {ROOT, ALL}, {1, 0}, false, COUNTS_UNIFORM},
    [COLLECTIVE_ALLTOALL] = {"alltoall", {ALL, ALL}, {1, 1}, false, COUNTS_UNIFORM},
    [COLLECTIVE_REDUCE_SCATTERV] = {"reduce_scatterv", {ALL, ALL}, {1, 0}, true, COUNTS_PUBLIC},
    [COLLECTIVE_ALLGATHERV] = {"allgatherv", {ALL, ALL}, {0, 1}, false, COUNTS_PUBLIC},
    [COLLECTIVE_GATHERV] = {"gatherv", {ALL, ROOT}, {0, 1}, false, COUNTS_PRIVATE},
    [COLLECTIVE_SCATTERV] = {"scatterv", {ROOT, ALL}, {1, 0}, false, COUNTS_PRIVATE},
    [COLLECTIVE_ALLTOALLV] = {"alltoallv", {ALL, ALL}, {1, 1}, false, COUNTS_PRIVATE},
    [COLLECTIVE_TRANSFER] = {"send/recv", {ROOT, PARTY_OTHERS}, {0, 0}, false, COUNTS_UNIFORM},
};

const char *dtype_name(unsigned dtype)
{
    static const char *const names[DTYPE_COUNT] = {
        "int8",   "uint8",   "int16",    "uint16",  "int32",   "uint32",      "int64",
        "uint64", "float16", "bfloat16", "float32", "float64", "float8_e4m3", "float8_e5m2"};
    return dtype < DTYPE_COUNT ? names[dtype] : NULL;
}

const char *op_name(unsigned op)
{
    static const char *const names[OP_COUNT] = {"sum",  "prod", "min",  "max",       "avg",
                                                "band", "bor",  "bxor", "premul_sum"};
    return op < OP_COUNT ? names[op] : NULL;
}

uint64_t shapes_bytes(const struct shape shapes[SIDE_COUNT], coll_dtype dtype)
{
    uint64_t most = 0;
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct shape *shape = &shapes[side];
        uint64_t count = shape->extents ? 0 : shape->blocks * shape->count;
        for (uint32_t block = 0; shape->extents && block < shape->blocks; block++)
            count += shape->extents[block].count;
        most = max_u64(most, count);
    }
    return most * dtype_size(dtype);
}

uint64_t shape_span(const struct shape *shape, coll_dtype dtype)
{
    const uint64_t most = MAX_BUFFER_BYTES;
    if (!shape->blocks)
        return 0;
    if (shape->count > most)
        return UINT64_MAX;
    uint64_t end = shape->extents ? 0 : shape->blocks * shape->count;
    for (uint32_t block = 0; shape->extents && block < shape->blocks; block++) {
        const struct extent *extent = &shape->extents[block];
        if (!extent->count)
            continue;
        if (!range_fits(extent->offset, extent->count, most))
            return UINT64_MAX;
        end = max_u64(end, extent->offset + extent->count);
    }
    return end * dtype_size(dtype) > most ? UINT64_MAX : end * dtype_size(dtype);
}

coll_status signature_validate(const struct signature *signature, uint32_t size, struct error *err)
{
    if (signature->collective >= COLLECTIVE_COUNT)
        return error_set(err, COLL_ERR_UNSUPPORTED, "collective %u is unknown",
                         signature->collective);
    if (signature->dtype >= DTYPE_COUNT)
        return error_set(err, COLL_ERR_INVALID, "dtype is not a coll_dtype");
    if (signature->op >= OP_COUNT)
        return error_set(err, COLL_ERR_INVALID, "op is not a coll_op");
    bool bitwise = signature->op >= COLL_BAND && signature->op <= COLL_BXOR;
    if (bitwise && dtype_is_float(signature->dtype))
        return error_set(err, COLL_ERR_INVALID, "op %s needs an integer type, not %s",
                         op_name(signature->op), dtype_name(signature->dtype));
    if (signature->root >= size)
        return error_set(err, COLL_ERR_INVALID, "root %d is not a rank from 0 to %u",
                         (int)signature->root, size - 1);
    return COLL_OK;
}

void signature_describe(const struct signature *signature, uint32_t global_root, char *text,
                        size_t size)
{
    struct error ignored;
    if (signature_validate(signature, MAX_RANKS, &ignored)) {
        text_append(text, size, "made a call that this daemon does not know");
        return;
    }
    const struct collective_traits *traits = signature_traits(signature);
    unsigned long long count = signature->count;
    const char *type = dtype_name(signature->dtype);
    text_append(text, size, "called %s", traits->name);
    if (traits->counts == COUNTS_PRIVATE)
        text_append(text, size, " with %s", type);
    else if (traits->counts == COUNTS_PUBLIC)
        text_append(text, size, " with counts of up to %llu %s (digest %08x)", count, type,
                    signature->digest);
    else if (signature->collective != COLLECTIVE_BARRIER)
        text_append(text, size, " with %llu %s", count, type);
    if (traits->counts == COUNTS_UNIFORM && signature->digest)
        text_append(text, size, " fused from a group (digest %08x)", signature->digest);
    if (traits->reduces)
        text_append(text, size, ", op %s", op_name(signature->op));
    if (collective_is_rooted(traits) && signature->collective != COLLECTIVE_TRANSFER) {
        text_append(text, size, ", root %u", signature->root);
        if (global_root != signature->root)
            text_append(text, size, " (global rank %u)", global_root);
    }
    if (signature->refused)
        text_append(text, size, ", after %u refused call%s", signature->refused,
                    signature->refused == 1 ? "" : "s");
}
