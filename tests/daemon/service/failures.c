/* test-service-failures SOCKET COUNT: forms so many communicators of one rank, and aborts each. */
#include <collclient.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    coll_client *client = NULL;
    coll_status status = argc == 3 ? coll_connect(argv[1], &client) : COLL_ERR_INVALID;
    for (long left = status ? 0 : strtol(argv[2], NULL, 10); left && !status; left--) {
        coll_comm *comm;
        if (!(status = coll_comm_join(client, "doomed", 0, 1, NULL, &comm))) {
            coll_comm_abort(comm);
            coll_comm_leave(comm);
        }
    }
    if (status)
        puts(coll_last_error());
    coll_disconnect(client);
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
