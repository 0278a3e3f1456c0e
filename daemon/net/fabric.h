/* What a port needs of libfabric whatever its kind of endpoint: a domain, queues and memory keys.
 */
#pragma once

#include "base/fault.h"
#include "daemon/net/random.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>

struct fabric {
    /* The library's exports. The rest of its API is inline calls through the objects. */
    __typeof__(fi_getinfo) *get_info;
    __typeof__(fi_dupinfo) *copy_info;
    __typeof__(fi_freeinfo) *free_info;
    __typeof__(fi_fabric) *open_fabric;
    __typeof__(fi_strerror) *describe;

    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *events;
    struct fid_cq *completions;
    int fd; /* an epoll set of both queues */
    struct random random;
};

/* fabric_close() must follow, after a failure too. */
coll_status fabric_open(struct fabric *fabric, const struct sockaddr *local, enum fi_ep_type type,
                        struct fault *fault);
void fabric_close(struct fabric *fabric);

/* Registers memory, under an unguessable key if the provider lets us choose. */
int fabric_register(struct fabric *fabric, void *data, size_t bytes, uint64_t access,
                    struct fid_mr **region);

/* The same for memory that only this side names. Leaves NULL if the provider needs no region. */
int fabric_register_local(struct fabric *fabric, void *data, size_t bytes, uint64_t access,
                          struct fid_mr **region);

/* Whether both queues are empty and fd will tell when they no longer are. */
bool fabric_may_sleep(struct fabric *fabric);

/* Closes any libfabric object. Takes NULL. */
#define fabric_release(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0)
