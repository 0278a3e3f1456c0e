/* Compile-time comparisons with a vendor's header, whose types already stand in for ours. */
#pragma once

#include "gpu/gpu.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is " #theirs)
#define SAME_OFFSET(type, member, our_type, our_member)                                            \
    SAME(offsetof(type, member), offsetof(our_type, our_member))
#define SAME_FUNCTION(table, member, symbol)                                                       \
    _Static_assert(__builtin_types_compatible_p(__typeof__(((struct table *)0)->member),           \
                                                __typeof__(&(symbol))),                            \
                   #member " has the prototype of " #symbol);

/* The stand-ins are passed as ours are. */
SAME(sizeof(api_result), sizeof(int));
SAME(sizeof(api_capture_mode), sizeof(int));
SAME(sizeof(api_capture_status), sizeof(int));
SAME(sizeof(api_address), sizeof(void *));
SAME(sizeof(api_capture_id), sizeof(uint64_t));
SAME(sizeof(api_uuid), GPU_UUID_BYTES);
SAME(sizeof(api_ipc_handle), GPU_HANDLE_BYTES);
