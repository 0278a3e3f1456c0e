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

struct launcher_identity {
    int size;               /* of the job; 0 if it is not known */
    bool has_id;            /* the token alone tells the job from others */
    uint64_t launch;        /* a hash of what else does; no part of the token, which spares share */
    enum identity identity; /* how well the two do together */
};

struct launcher_identity launcher_identify(void);
