#include "libclient/client/last_error.h"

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
