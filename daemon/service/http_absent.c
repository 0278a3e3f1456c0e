/* Takes the place of http.c in a build without libmicrohttpd. */
#include "daemon/service/http.h"

coll_status http_open(const char *address, struct fault *fault)
{
    return fault_set(fault, COLL_ERR_UNSUPPORTED,
                     "cannot serve metrics on %s: this colld was built without libmicrohttpd",
                     address);
}

void http_close(void)
{
}
