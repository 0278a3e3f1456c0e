/* Checks the arguments of a dispatch or a combine, and adds them to a copy of the shared job. */
#pragma once

#include "libclient/experts/experts.h"

/* A call's flags, and what its job does not hold. */
struct experts_request {
    uint32_t flags;
    size_t token_count; /* which the caller compares with max_tokens */
};

coll_status dispatch_read(const struct coll_experts *experts, const void *given,
                          struct experts_job *job, struct experts_request *request,
                          struct error *err);
coll_status combine_read(const struct coll_experts *experts, const void *given,
                         struct experts_job *job, struct experts_request *request,
                         struct error *err);

/* Sets the mode and the time-out of the communicator's calls. */
coll_status call_read(const struct coll_experts *experts, const coll_call *given, coll_call *call,
                      struct error *err);
