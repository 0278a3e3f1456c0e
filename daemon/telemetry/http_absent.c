/* Takes the place of http.c in a build without libmicrohttpd. */
#include "daemon/telemetry/http.h"

coll_status http_load(struct error *err)
{
    return error_set(err, COLL_ERR_UNSUPPORTED,
                     "cannot serve metrics: this colld was built without libmicrohttpd");
}

coll_status http_open(UNUSED const char *address, UNUSED int socket, struct error *err)
{
    return http_load(err);
}

void http_close(void)
{
}

const struct listener *http_listener(void)
{
    return NULL;
}
