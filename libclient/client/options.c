#include "libclient/client/options.h"

#include <string.h>

#define LARGEST_OPTIONS 4096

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
