/* The GPU, which NCCL's API leaves implicit. */
#pragma once

/* The calling thread's GPU; 0 if it has chosen none, and COLL_HOST if the process sees none. */
int process_device(void);
int process_device_count(void);
