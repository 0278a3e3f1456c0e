#include "libclient/client/last_error.h"

#include "proto/collective/collective.h"

#define LARGEST_OPTIONS 4096

static _Thread_local struct error last;

struct error *last_error_of_thread(void)
{
    return &last;
}

coll_status last_error_publish(const struct error *err)
{
    last = *err;
    return err->status;
}

const char *coll_last_error(void)
{
    return last.text;
}

coll_status options_read(void *to, size_t size, size_t first_size, const void *from,
                         const char *name, struct error *err)
{
    memset(to, 0, size);
    if (!from)
        return COLL_OK;
    size_t given = *(const size_t *)from ? *(const size_t *)from : first_size;
    if (given < first_size || given > LARGEST_OPTIONS)
        return error_set(err, COLL_ERR_INVALID, "%s->size is %zu: set it to sizeof *%s", name,
                         given, name);
    memcpy(to, from, min_u64(given, size));
    for (size_t i = size; i < given; i++)
        if (((const char *)from)[i])
            return error_set(err, COLL_ERR_UNSUPPORTED,
                             "%s sets a field that libcollclient " COLLD_VERSION " does not know",
                             name);
    return COLL_OK;
}

const char *coll_version(void)
{
    return COLLD_VERSION;
}

const char *coll_status_name(coll_status status)
{
    return status_name(status);
}

const char *coll_dtype_name(coll_dtype dtype)
{
    return dtype_name(dtype);
}

const char *coll_op_name(coll_op op)
{
    return op_name(op);
}

size_t coll_dtype_size(coll_dtype dtype)
{
    return (unsigned)dtype < DTYPE_COUNT ? dtype_size(dtype) : 0;
}
