/* The library's version, and the names and sizes of the API's enumerations. */
#include "proto/collective/collective.h"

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
