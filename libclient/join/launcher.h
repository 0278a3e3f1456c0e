/*
 * Reads what a job's launcher (colld-run, torchrun, Open MPI, MPICH or Slurm) has put in the
 * environment: the rank, the size, a host to meet at, and what tells the job from others.
 */
#pragma once

#include "base/error.h"
#include "proto/limits.h"

struct launcher_job {
    int rank, size;
    char name[3 * MAX_NAME_BYTES]; /* as coll_comm_join() takes it */
};

/* own_name tells a job's communicators apart, and may be NULL. */
coll_status launcher_read_job(const char *own_name, struct launcher_job *job, struct error *err);

/* The job's id and restart count, or an empty string without a launcher. */
void launcher_token(char *token, size_t size);

/*
 * How well that token tells this job from others. For a communicator of the job's own size, *launch
 * becomes a hash of what else does so. That is no part of the token, which spares must share.
 */
enum identity launcher_identify(int size, uint64_t *launch);
