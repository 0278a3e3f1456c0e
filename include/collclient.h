/*
 * libcollclient: collective communication through the node's colld.
 *
 * Every function that can fail returns a status and leaves an explanation for coll_last_error().
 * Option structs start with their size, and zero means the default in every field:
 *
 *     coll_call call = {.size = sizeof call, .flags = COLL_ON_STREAM, .stream = stream};
 *
 * A client may be shared by threads. One thread at a time uses a communicator and its requests,
 * coll_comm_abort() and coll_comm_error() aside. Handles are void in a forked child.
 */
#ifndef COLLCLIENT_H
#define COLLCLIENT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

typedef struct coll_client coll_client;
typedef struct coll_comm coll_comm;
typedef struct coll_experts coll_experts;
typedef struct coll_request coll_request;

typedef enum coll_status {
    COLL_OK = 0,
    COLL_ERR_INVALID = 1,      /* a bad argument, or two jobs that use one name */
    COLL_ERR_MISMATCH = 2,     /* ranks disagree about a call or a join */
    COLL_ERR_TIMEOUT = 3,      /* some rank did not arrive in time */
    COLL_ERR_PEER_LOST = 4,    /* a rank or its node died, or left too early */
    COLL_ERR_DAEMON = 5,       /* this node's daemon cannot be reached */
    COLL_ERR_ABORTED = 6,      /* by a rank, or by an operator with colld-ctl */
    COLL_ERR_NO_MEMORY = 7,    /* memory or another resource ran out */
    COLL_ERR_LIMIT = 8,        /* a documented limit was reached */
    COLL_ERR_DEVICE = 9,       /* a GPU or its driver is missing or failed */
    COLL_ERR_NETWORK = 10,     /* another daemon cannot be reached */
    COLL_ERR_UNSUPPORTED = 11, /* the library and the daemon differ in release, or lack this */
    COLL_ERR_NO_QUORUM = 12    /* a shrink left this rank out, or found too few others */
} coll_status;

typedef enum coll_dtype {
    COLL_INT8 = 0,
    COLL_UINT8 = 1,
    COLL_INT16 = 2,
    COLL_UINT16 = 3,
    COLL_INT32 = 4,
    COLL_UINT32 = 5,
    COLL_INT64 = 6,
    COLL_UINT64 = 7,
    COLL_FLOAT16 = 8,
    COLL_BFLOAT16 = 9,
    COLL_FLOAT32 = 10,
    COLL_FLOAT64 = 11,
    COLL_FLOAT8_E4M3 = 12,
    COLL_FLOAT8_E5M2 = 13
} coll_dtype;

typedef enum coll_op {
    COLL_SUM = 0,
    COLL_PROD = 1,
    COLL_MIN = 2,
    COLL_MAX = 3,
    COLL_AVG = 4,
    COLL_BAND = 5, /* the bitwise ops take integer types only */
    COLL_BOR = 6,
    COLL_BXOR = 7,
    COLL_PREMUL_SUM = 8 /* each rank's input times its own coll_call.factor, summed */
} coll_op;

/* The device number of host memory. */
#define COLL_HOST (-1)

/* --- Names and errors --- */

const char *coll_version(void);

/* This thread's last failure: what, which rank, what to do. Valid until its next failure. */
const char *coll_last_error(void);

/* These return NULL, or 0, for a value that is not in the enumeration. */
const char *coll_status_name(coll_status status); /* "COLL_ERR_TIMEOUT" */
const char *coll_dtype_name(coll_dtype dtype);    /* "float32" */
const char *coll_op_name(coll_op op);             /* "sum" */
size_t coll_dtype_size(coll_dtype dtype);

/* --- Clients --- */

/* A NULL socket_path means $COLLD_SOCKET, then /run/colld/colld.sock. */
coll_status coll_connect(const char *socket_path, coll_client **client);

/* Leaves the client's communicators and frees its memory. Takes NULL. */
void coll_disconnect(coll_client *client);

/*
 * Zeroed memory that collectives use in place where they can. device is COLL_HOST or the caller's
 * own GPU ordinal. A failed call may replace host pages with copies at the same address: see
 * failures.md. coll_mem_free() takes NULL.
 */
coll_status coll_mem_alloc(coll_client *client, size_t bytes, int device, void **ptr);
coll_status coll_mem_free(coll_client *client, void *ptr);

/* --- Communicators --- */

/*
 * coll_comm_options.flags. All ranks must agree on the first two. By default a result's bits depend
 * only on the ranks' placement, and floats narrower than float32 are rounded once, across nodes
 * too. COLL_ORDER_ANY, which COLL_ORDER=any in the environment sets as well, asks only for the same
 * bits on every rank. Nodes may then round their partial results, and so send fewer bytes.
 */
#define COLL_ORDER_ANY 0x1u
#define COLL_FLOAT32_PARTIALS 0x2u /* partial results stay float32 even with COLL_ORDER_ANY */
#define COLL_ON_DEVICE 0x4u        /* .device is set, since 0 is a valid ordinal */

/*
 * After a failure, streams stay at the failed call until coll_comm_abort() or coll_comm_leave(), as
 * NCCL's do, and no output is poisoned. The program must watch coll_comm_error() while it waits.
 */
#define COLL_HOLD_STREAMS 0x100u

/* A spare takes only the place of the global rank that .global_ranks points to. */
#define COLL_CLAIM_GLOBAL_RANK 0x200u

typedef struct coll_comm_options {
    size_t size;
    uint32_t flags;
    int device;          /* this rank's GPU, or COLL_HOST; default: the caller's current one */
    uint64_t timeout_ms; /* of the join and of calls; default: $COLL_TIMEOUT_MS, then 10 minutes */
    const char *token;   /* only ranks with equal tokens meet; default: $COLL_TOKEN */
    uint32_t weight;     /* share of a busy daemon, 1 to 100; default: 1 */
    uint32_t reserved;
    uint64_t join_timeout_ms; /* of the join alone; default: timeout_ms */
    /* "name=bytes,...": switch points instead of the daemon's. Only rank 0's are used. */
    const char *tuning;
    /* Labels, which only errors, logs and colld-ctl use. All ranks should give the same. */
    const char *description; /* shown in place of the name, such as "tensor_parallel" */
    const char *job;         /* default: $COLL_JOB_ID, then the launcher's job id */
    const int *global_ranks; /* each rank's number in its job; a split or a grow inherits them */
} coll_comm_options;

/*
 * Returns once all ranks have joined. name is "job" for ranks on this node, or "job@host[:port]"
 * when that daemon coordinates ranks on several. options may be NULL.
 */
coll_status coll_comm_join(coll_client *client, const char *name, int rank, int size,
                           const coll_comm_options *options, coll_comm **comm);

/*
 * Joins with the rank, the size and the coordinator that the launcher put in the environment:
 * colld-run, torchrun, Open MPI, MPICH or Slurm. name tells a job's communicators apart, and may be
 * NULL.
 */
coll_status coll_comm_join_env(coll_client *client, const char *name,
                               const coll_comm_options *options, coll_comm **comm);

/*
 * What coll_comm_join_env() would join as, for a program that must first choose its GPU. Without a
 * launcher, size is 0. local_rank is -1 where the launcher gives none. Each may be NULL.
 */
coll_status coll_env_place(int *rank, int *size, int *local_rank);

/* Like ncclUniqueId: one rank creates it, the program passes it round, and all join by it. */
#define COLL_ID_BYTES 128
typedef struct coll_id {
    char opaque[COLL_ID_BYTES];
} coll_id;

coll_status coll_id_create(coll_client *client, coll_id *id);
coll_status coll_comm_join_id(coll_client *client, const coll_id *id, int rank, int size,
                              const coll_comm_options *options, coll_comm **comm);

/* The colour of a rank that joins no part of a split; it gets a NULL communicator. */
#define COLL_NO_COLOR (-1)

/*
 * A collective call. Ranks with one colour form a communicator, ordered by key and then by their
 * old rank. NULL options inherit the parent's.
 */
coll_status coll_comm_split(coll_comm *comm, int color, int key, const coll_comm_options *options,
                            coll_comm **part);

/* coll_shrink_options.flags: go on without a majority, if all who do have set this. */
#define COLL_ALLOW_MINORITY 0x1u

typedef struct coll_shrink_options {
    size_t size;
    uint32_t flags;
    uint32_t reserved;
    const int *exclude; /* ranks not to wait for; any one caller can leave a rank out */
    size_t exclude_count;
    uint64_t timeout_ms; /* ranks that are later are left out; default: the communicator's */
} coll_shrink_options;

/*
 * Gives the ranks that call it a new communicator, in their old order. It waits for every rank that
 * is not dead, cut off or excluded. The callers must be a majority of the ranks not known to be
 * dead, or half of them including the lowest. comm may have failed or not, and must still be left.
 */
coll_status coll_comm_shrink(coll_comm *comm, const coll_shrink_options *options,
                             coll_comm **survivors);

/*
 * Mends comm in place, and clears its error. The survivors call it, under the rules of a shrink,
 * and so do ranks whose daemon has been restarted. Spares that wait under `name` take the lost
 * ranks' numbers; it may be NULL if no rank was lost. Captured graphs stay valid. Calls that are
 * under way fail, and coll_comm_abort() ends the wait. After an error, comm can be repaired again
 * or, unless its daemon was lost, shrunk.
 */
coll_status coll_comm_repair(coll_comm *comm, const char *name, const coll_shrink_options *options);

/*
 * All ranks call this to get a communicator with `spares` more ranks after their own. Spares wait
 * under the same name and token, and are taken oldest first. name is as for coll_comm_join(). NULL
 * options inherit comm's. comm must still be left.
 */
coll_status coll_comm_grow(coll_comm *comm, const char *name, int spares,
                           const coll_comm_options *options, coll_comm **grown);

/* Waits until a grow or a repair takes this rank; coll_comm_rank() then says which it is. */
coll_status coll_comm_join_spare(coll_client *client, const char *name,
                                 const coll_comm_options *options, coll_comm **comm);

/* -1 for NULL. */
int coll_comm_rank(const coll_comm *comm);
int coll_comm_size(const coll_comm *comm);
int coll_comm_node_count(const coll_comm *comm);

/* The sticky error, or COLL_OK. Sets coll_last_error(). */
coll_status coll_comm_error(coll_comm *comm);

/* Fails the communicator on every rank. From any thread; waits for nobody. Leave it afterwards. */
coll_status coll_comm_abort(coll_comm *comm);

/*
 * Waits for this rank's calls in flight, on streams and in launched graphs too. After a failure, it
 * waits until the daemon has let go of their GPU memory. Returns as coll_comm_error() does.
 */
coll_status coll_comm_flush(coll_comm *comm);

/*
 * Waits as coll_comm_flush() does, then frees the handle and its requests, failed or not.
 * Other ranks finish the calls that this one took part in. Graphs that captured its calls must not
 * run afterwards. Takes NULL.
 */
coll_status coll_comm_leave(coll_comm *comm);

/* --- Ways to call --- */

/*
 * coll_call.flags: order the call on .stream; COLL_OK then means enqueued. The stream may be
 * capturing. A replay takes its place among the communicator's calls when the graph is launched.
 * If the call fails, coll_comm_error() says so before the stream moves on, and its output has all
 * bits set, in later replays too.
 */
#define COLL_ON_STREAM 0x1u

/* A NULL call, or one with neither a stream nor a request, blocks until the operation is done. */
typedef struct coll_call {
    size_t size;
    uint32_t flags;
    uint32_t reserved;
    void *stream;           /* a CUstream, cudaStream_t or hipStream_t */
    coll_request **request; /* return at once, and put a request here; not with a stream */
    uint64_t timeout_ms;    /* default: the communicator's */
    /*
     * For COLL_PREMUL_SUM: one element of the call's type. In host memory it is read during the
     * call; in GPU memory, when the operation runs.
     */
    const void *factor;
} coll_call;

/*
 * Requests progress on their own. Both functions return the operation's status once it is done and
 * then free the request; coll_request_test() returns COLL_OK with *done = 0 until then.
 */
coll_status coll_request_test(coll_request *request, int *done);
coll_status coll_request_wait(coll_request *request);

/* A descriptor that turns readable when the request is done. The request owns it. */
coll_status coll_request_fd(coll_request *request, int *fd);

/*
 * This thread's calls between the two only record their arguments; coll_group_end() starts
 * them together, and waits for the blocking ones. Groups nest and may span communicators. A
 * communicator's collectives run in order and may share memory, and so may the receives from one
 * peer. Any other use of a call's output refuses the whole group. Small allreduces that follow each
 * other may be fused, so all ranks must group them alike.
 */
coll_status coll_group_start(void);
coll_status coll_group_end(void);

/*
 * --- Operations ---
 *
 * Any pointer works: malloc, stack, any GPU allocator, coll_mem_alloc(). Counts and offsets are in
 * elements. A buffer that only the root uses is ignored on other ranks. Buffers may overlap only
 * in the in-place form given with each operation. Once a call has returned, or its stream has moved
 * on, its buffers are the caller's again, after an error too. A call that starts and then fails
 * sets all bits of its output; one that is refused writes nothing.
 */

/* In place: send == recv. */
coll_status coll_allreduce(coll_comm *comm, const void *send, void *recv, size_t count,
                           coll_dtype dtype, coll_op op, const coll_call *call);
coll_status coll_reduce(coll_comm *comm, const void *send, void *recv, size_t count,
                        coll_dtype dtype, coll_op op, int root, const coll_call *call);
coll_status coll_broadcast(coll_comm *comm, const void *send, void *recv, size_t count,
                           coll_dtype dtype, int root, const coll_call *call);

/* In place: recv is this rank's block of send. */
coll_status coll_reduce_scatter(coll_comm *comm, const void *send, void *recv,
                                size_t count_per_rank, coll_dtype dtype, coll_op op,
                                const coll_call *call);
coll_status coll_scatter(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                         coll_dtype dtype, int root, const coll_call *call);

/* In place: send is this rank's block of recv. */
coll_status coll_allgather(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                           coll_dtype dtype, const coll_call *call);
coll_status coll_gather(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                        coll_dtype dtype, int root, const coll_call *call);

/* In place: send == recv. */
coll_status coll_alltoall(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                          coll_dtype dtype, const coll_call *call);

/*
 * The variable-count forms. Each array has an entry per rank and is read during the call. NULL
 * offsets mean that the blocks follow each other in rank order. In place as above, except
 * for alltoallv.
 */
coll_status coll_allgatherv(coll_comm *comm, const void *send, void *recv, const size_t *counts,
                            const size_t *offsets, coll_dtype dtype, const coll_call *call);
coll_status coll_reduce_scatterv(coll_comm *comm, const void *send, void *recv,
                                 const size_t *counts, const size_t *offsets, coll_dtype dtype,
                                 coll_op op, const coll_call *call);
coll_status coll_gatherv(coll_comm *comm, const void *send, size_t send_count, void *recv,
                         const size_t *recv_counts, const size_t *recv_offsets, coll_dtype dtype,
                         int root, const coll_call *call);
coll_status coll_scatterv(coll_comm *comm, const void *send, const size_t *send_counts,
                          const size_t *send_offsets, void *recv, size_t recv_count,
                          coll_dtype dtype, int root, const coll_call *call);
coll_status coll_alltoallv(coll_comm *comm, const void *send, const size_t *send_counts,
                           const size_t *send_offsets, void *recv, const size_t *recv_counts,
                           const size_t *recv_offsets, coll_dtype dtype, const coll_call *call);

/*
 * Sends and receives match first in, first out per ordered pair, and must agree on count and type.
 * A send may wait for its receive, so exchanges and sends to oneself need a group or requests.
 */
coll_status coll_send(coll_comm *comm, const void *buf, size_t count, coll_dtype dtype, int peer,
                      const coll_call *call);
coll_status coll_recv(coll_comm *comm, void *buf, size_t count, coll_dtype dtype, int peer,
                      const coll_call *call);

coll_status coll_barrier(coll_comm *comm, const coll_call *call);

/*
 * --- Mixture of experts ---
 *
 * Dispatch and combine are collective calls. They block or go on a stream, and take no request and
 * no group. Their buffers must not overlap, and all lie on the communicator's GPU, or all in host
 * memory. No send or receive may be waiting for its other half meanwhile. See experts.md.
 */

/* coll_experts_options.flags: the buffers are in host memory, though the communicator has a GPU. */
#define COLL_EXPERTS_ON_HOST 0x1u

/* All ranks must agree on these, but for row_multiple. */
typedef struct coll_experts_options {
    size_t size;
    uint32_t flags;
    uint32_t reserved;
    size_t expert_count; /* a multiple of the ranks; rank 0 has the first ones, and so on */
    size_t top_k;        /* expert ids of a token */
    size_t hidden;       /* elements of a token */
    size_t max_tokens;   /* that a rank may dispatch in one call */
    size_t row_multiple; /* each expert's rows are padded with zeros to a multiple; default: 1 */
} coll_experts_options;

/* A collective call. Allocates the buffers that the calls share. Leaving comm destroys them. */
coll_status coll_experts_create(coll_comm *comm, const coll_experts_options *options,
                                coll_experts **experts);

/*
 * After coll_comm_repair(), and before any other call or replay: the survivors call this where the
 * spares call coll_experts_create(). Graphs stay valid. Handles do not, and calls under way end.
 */
coll_status coll_experts_repair(coll_experts *experts);

/*
 * A collective call, which first waits as coll_comm_flush() does. Graphs with its calls must not
 * run afterwards. Takes NULL.
 */
void coll_experts_destroy(coll_experts *experts);

/*
 * A handle is so many bytes of the caller's memory, at a multiple of 16. Dispatch writes the
 * routing there, and nothing else refers to it. 0 for NULL.
 */
size_t coll_experts_handle_bytes(const coll_experts *experts);

/*
 * Flags of both calls. With COLL_SEND_ONLY the call only starts, and its buffers stay in use until
 * coll_experts_receive(). Up to 8 such calls may be under way, each with its own handle.
 */
#define COLL_SEND_ONLY 0x1u
#define COLL_REUSE_ROUTING 0x2u /* dispatch reads the handle, and ignores ids */

typedef struct coll_dispatch_args {
    size_t size;
    uint32_t flags;
    uint32_t reserved;
    coll_dtype dtype;    /* of tokens and rows: float32, or a narrower float */
    coll_dtype id_dtype; /* COLL_INT32 or COLL_INT64 */
    size_t token_count;  /* may be 0 */
    size_t row_capacity; /* more rows than this, padding included, fail the communicator */
    size_t scale_count;  /* of each token; may be 0 */
    const void *tokens;  /* [token_count][hidden] */
    const float *scales; /* [token_count][scale_count] */
    const void *ids;     /* [token_count][top_k]; -1 is no expert */
    void *handle;
    /* By expert, then by the rank, token and id that they come from. Later rows are left alone. */
    void *rows;        /* [row_capacity][hidden] */
    float *row_scales; /* [row_capacity][scale_count] */
    int32_t *counts;   /* [this rank's experts]: rows, without padding; or NULL */
    int32_t *origins;  /* [row_capacity]: (rank * max_tokens + token) * top_k + k, or -1; or NULL */
} coll_dispatch_args;

coll_status coll_dispatch(coll_experts *experts, const coll_dispatch_args *args,
                          const coll_call *call);

typedef struct coll_combine_args {
    size_t size;
    uint32_t flags;
    coll_dtype dtype;   /* of rows and tokens: float32, float16 or bfloat16 */
    size_t token_count; /* as in the dispatch */
    size_t row_capacity;
    const void *rows;     /* [row_capacity][hidden], laid out as by the dispatch */
    const float *weights; /* [token_count][top_k]; or NULL, for all 1 */
    const void *handle;
    void *tokens; /* [token_count][hidden]: each the weighted sum of its rows, made in float32 */
} coll_combine_args;

coll_status coll_combine(coll_experts *experts, const coll_combine_args *args,
                         const coll_call *call);

/* Ends the call that was started with this handle. All ranks must end theirs in the same order. */
coll_status coll_experts_receive(coll_experts *experts, const void *handle, const coll_call *call);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
