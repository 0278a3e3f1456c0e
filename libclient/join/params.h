/*
 * Fills in the parameters of a join from the options, the name and the environment, and checks
 * them.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Leaves the name, the coordinator, the rank and the size empty. `given` may be NULL. */
coll_status join_params_init(struct join_params *params, const coll_comm_options *given,
                             struct error *err);

/* Takes "job" or "job@host[:port]". */
coll_status join_params_address(struct join_params *params, const char *name, struct error *err);
