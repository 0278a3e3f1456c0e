/*
 * Loads libfabric, and wraps what both back ends need of it: a domain, completion queues and memory
 * registration. Each port owns one struct fabric.
 */
#pragma once

#include "daemon/net/link.h"
#include "daemon/net/random.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

/* No completion need follow when a provider that said -FI_EAGAIN finds room again. */
#define FABRIC_RETRY_TIME (100 * MICROSECOND)
#define FABRIC_COMPLETIONS_PER_READ 32
#define FABRIC_QUEUE_SIZE 8192
#define FABRIC_IDLE_POLLS 64

/* The library's exports. The rest of its API is inline calls through the objects. */
extern struct libfabric {
    __typeof__(fi_version) *version;
    __typeof__(fi_getinfo) *get_info;
    __typeof__(fi_dupinfo) *copy_info;
    __typeof__(fi_freeinfo) *free_info;
    __typeof__(fi_fabric) *open_fabric;
    __typeof__(fi_strerror) *describe;
} libfabric;

coll_status libfabric_load(struct error *err);

/* The provider's text for an error of either sign, and the limit on locked memory if that fits. */
const char *fabric_describe(int error, char text[NET_WHY_BYTES]);

/* The same for a failed operation, with the device's own words, which often say much more. */
const char *fabric_describe_completion(struct fid_cq *queue, const struct fi_cq_err_entry *entry,
                                       char text[NET_WHY_BYTES]);

/* Appends the limit on locked memory and how to raise it, if it is less than `enough` bytes. */
void fabric_append_lock_limit(char *text, size_t size, uint64_t enough);

struct fabric {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    int fd; /* an epoll set of the queues */
};

/* Those that return int give 0 or a negative error of libfabric's. */

/* fabric_close() must follow, after a failure too. */
int fabric_open(struct fabric *fabric, const struct fi_info *info);
void fabric_close(struct fabric *fabric);
coll_status fabric_explain(const struct fi_info *info, int error, struct error *err);

int fabric_open_completions(struct fabric *fabric, enum fi_wait_obj wait, struct fid_cq **queue);

/* Adds a queue to fd, or takes it out: operation is EPOLL_CTL_ADD or EPOLL_CTL_DEL. */
int fabric_watch(struct fabric *fabric, struct fid *queue, int operation);

static inline bool fabric_needs(const struct fabric *fabric, int memory_mode)
{
    return fabric->info->domain_attr->mr_mode & memory_mode;
}

/*
 * For any thread. The endpoint matters only with FI_MR_ENDPOINT. The key is unguessable if the
 * provider lets us choose.
 */
int fabric_register(struct fabric *fabric, struct fid_ep *endpoint, const struct net_buffer *buffer,
                    uint64_t access, struct fid_mr **region);

/* For packets. Leaves NULL if the provider needs no region. */
int fabric_register_local(struct fabric *fabric, struct fid_ep *endpoint, void *data, size_t bytes,
                          struct fid_mr **region);

/* How much of a write of `left` bytes the provider gets at a time. */
static inline size_t fabric_write_step(const struct fabric *fabric, size_t left)
{
    return min_u64(left, min_u64(fabric->info->ep_attr->max_msg_size, LINK_WRITE_BYTES));
}

static inline void *fabric_descriptor(struct fid_mr *region)
{
    return region ? fi_mr_desc(region) : NULL;
}

/*
 * Whether to read a queue that is seldom used, at the cost of system calls: now and then, and
 * preferably not while a message that has just come waits for its answer. FABRIC_IDLE_POLLS in
 * *polls makes it due.
 */
static inline bool fabric_read_is_due(unsigned *polls, bool busy)
{
    if (++*polls < (busy ? 2 : 1) * FABRIC_IDLE_POLLS)
        return false;
    *polls = 0;
    return true;
}

/* Closes any libfabric object, and forgets it. Takes NULL. */
#define fabric_release(object)                                                                     \
    ((object) ? (void)(fi_close(&(object)->fid), (object) = NULL) : (void)0)
