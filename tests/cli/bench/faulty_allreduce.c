/* Linked around coll_allreduce(), it spoils rank 1's float32 calls in the way that $FAULT names. */
#include <collclient.h>
#include <stdlib.h>
#include <string.h>

__typeof__(coll_allreduce) __real_coll_allreduce, __wrap_coll_allreduce;

coll_status __wrap_coll_allreduce(coll_comm *comm, const void *send, void *recv, size_t count,
                                  coll_dtype dtype, coll_op op, const coll_call *call)
{
    static unsigned calls;
    static float elsewhere[1024];
    const char *fault = getenv("FAULT");
    if (!fault || dtype != COLL_FLOAT32 || coll_comm_rank(comm) != 1)
        return __real_coll_allreduce(comm, send, recv, count, dtype, op, call);

    float *output = strcmp(fault, "stale") == 0 && calls++ ? elsewhere : recv;
    coll_status status = __real_coll_allreduce(comm, send, output, count, dtype, op, call);
    if (strcmp(fault, "value") == 0)
        output[count - 1] += 1;
    else if (strcmp(fault, "overrun") == 0)
        output[count] = 0;
    else if (strcmp(fault, "input") == 0)
        *(float *)send = 0.5F;
    return status;
}
