/* Takes the place of http.c in a build without libmicrohttpd. */
#include "daemon/telemetry/http.h"

coll_status http_load(struct fault *fault)
{
    return fault_set(fault, COLL_ERR_UNSUPPORTED,
                     "cannot serve metrics: this colld was built without libmicrohttpd");
}

coll_status http_open(UNUSED const char *address, struct fault *fault)
{
    return http_load(fault);
}

void http_close(void)
{
}
