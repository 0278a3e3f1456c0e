/*
 * The links of a struct coll_experts, and their memory. They follow from the options and from which
 * rank is on which node, so no other rank takes part, and a spare can make its own.
 */
#pragma once

#include "libclient/experts/experts.h"

/* Makes them, or after a repair makes anew what no longer fits. */
coll_status buffers_provide(struct coll_experts *experts, struct error *err);
void buffers_clear(struct coll_experts *experts);

/* On the host, after the allgather: maps the windows that the headers name. */
coll_status buffers_map_windows(struct coll_experts *experts, const struct experts_job *job,
                                struct error *err);
