/* What NCCL's API leaves implicit: the connection to colld, and the GPU. */
#pragma once

#include "libclient/nccl/result.h"

/* Connects on first use, and again in a forked child. The client lasts as long as the process. */
ncclResult_t process_client(coll_client **client);

/* The calling thread's GPU; 0 if it has chosen none, and COLL_HOST if the process sees none. */
int process_device(void);
int process_device_count(void);
