/* Open MPI, UCC and MPICH. MPI's default error handler ends the job, so calls need no checks. */
#include "base/util.h"
#include "benchmarks/peers/backend.h"
#include <mpi.h>

static struct backend_call prepared;

void backend_start(UNUSED const char *folder, int *rank, int *ranks)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

void backend_stop(void)
{
    MPI_Finalize();
}

void backend_prepare(const struct backend_call *call)
{
    prepared = *call;
}

static int call_make(const struct backend_call *c)
{
    int count = (int)c->count;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (c->kind) {
    case CALL_ALLREDUCE:
        return MPI_Allreduce(c->send, c->recv, count, MPI_FLOAT, MPI_SUM, all);
    case CALL_ALLGATHER:
        return MPI_Allgather(c->send, count, MPI_FLOAT, c->recv, count, MPI_FLOAT, all);
    case CALL_REDUCE_SCATTER:
        return MPI_Reduce_scatter_block(c->send, c->recv, count, MPI_FLOAT, MPI_SUM, all);
    case CALL_BROADCAST:
        return MPI_Bcast(c->recv, count, MPI_FLOAT, 0, all);
    case CALL_ALLTOALL:
        return MPI_Alltoall(c->send, count, MPI_FLOAT, c->recv, count, MPI_FLOAT, all);
    case CALL_SENDRECV:
        return MPI_Sendrecv(c->send, count, MPI_FLOAT, c->next, 0, c->recv, count, MPI_FLOAT,
                            c->previous, 0, all, MPI_STATUS_IGNORE);
    }
    abort();
}

void backend_run(uint64_t calls)
{
    for (uint64_t i = 0; i < calls; i++)
        call_make(&prepared);
}

void backend_barrier(void)
{
    MPI_Barrier(MPI_COMM_WORLD);
}

void backend_combine(double *values, size_t count, bool maximum)
{
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_DOUBLE, maximum ? MPI_MAX : MPI_SUM,
                  MPI_COMM_WORLD);
}
