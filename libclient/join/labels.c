#include "libclient/join/labels.h"

#include <stdio.h>

/* A scheduler's id comes before a launcher's, since it is the one that operators look for. */
static const char *job_from_environment(void)
{
    static const char *const names[] = {"COLL_JOB_ID", "SLURM_JOB_ID",        "PBS_JOBID",
                                        "LSB_JOBID",   "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE"};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        const char *value = getenv(names[i]);
        if (value && *value && strcmp(value, "none") != 0) /* torchrun's default */
            return value;
    }
    return "";
}

coll_status labels_read(struct join_params *params, struct error *err)
{
    coll_comm_options *options = &params->options;
    const char *description = options->description ? options->description : "";
    const char *job = options->job ? options->job : "";
    if (strlen(description) > MAX_NAME_BYTES || strlen(job) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID, "description and job must have at most %d bytes",
                         MAX_NAME_BYTES);
    snprintf(params->description, sizeof params->description, "%s", description);
    snprintf(params->job, sizeof params->job, "%s", *job ? job : job_from_environment());
    options->description = options->job = NULL;
    return COLL_OK;
}

coll_status labels_describe(struct join_params *params, Colld__Labels *labels, struct error *err)
{
    const int *global_ranks = params->options.global_ranks;
    colld__labels__init(labels);
    labels->description = params->description;
    labels->job = params->job;
    labels->numbered = global_ranks && params->size <= MAX_RANKS;
    labels->global_ranks = (uint32_t *)global_ranks;
    for (int rank = 0; labels->numbered && rank < params->size; rank++) {
        if (global_ranks[rank] < 0)
            return error_set(err, COLL_ERR_INVALID, "global_ranks[%d] is negative", rank);
        if (global_ranks[rank] != rank)
            labels->n_global_ranks = (size_t)params->size;
    }
    return COLL_OK;
}

coll_status labels_accept(struct coll_comm *comm, const Colld__Joined *joined, struct error *err)
{
    comm->params.options.global_ranks = NULL; /* They were the caller's. */
    if (joined->n_global_of_rank != comm->size)
        return COLL_OK;
    if (!(comm->global_ranks = calloc(comm->size, sizeof *comm->global_ranks)))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    memcpy(comm->global_ranks, joined->global_of_rank, comm->size * sizeof *comm->global_ranks);
    return COLL_OK;
}
