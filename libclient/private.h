/* What the NCCL library and the Python binding use beyond collclient.h. They ship with it. */
#pragma once

#include <collclient.h>

/*
 * coll_call.flags: in a group, this send may have the very buffer of a receive. NCCL leaves the
 * result undefined, but its benchmarks time such groups.
 */
#define CALL_MAY_SWAP 0x80000000u
