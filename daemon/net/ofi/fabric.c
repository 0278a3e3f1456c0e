#include "daemon/net/ofi/fabric.h"

#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#ifndef FABRIC_LIBRARY
#define FABRIC_LIBRARY "libfabric.so.1"
#endif
#define COMPLETION_QUEUE_SIZE 8192
#define KEY_ATTEMPTS 8

struct libfabric libfabric;
static struct error load_error;

static bool symbol_load(void *library, const char *name, void *function)
{
    void *symbol = dlsym(library, name);
    memcpy(function, (const void *)&symbol, sizeof(symbol));
    return symbol != NULL;
}

/* The library stays loaded: providers leave threads and exit handlers behind. */
static void libfabric_load_once(void)
{
    void *library = dlopen(FABRIC_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library || !symbol_load(library, "fi_version", (void *)&libfabric.version) ||
        !symbol_load(library, "fi_getinfo", (void *)&libfabric.get_info) ||
        !symbol_load(library, "fi_dupinfo", (void *)&libfabric.copy_info) ||
        !symbol_load(library, "fi_freeinfo", (void *)&libfabric.free_info) ||
        !symbol_load(library, "fi_fabric", (void *)&libfabric.open_fabric) ||
        !symbol_load(library, "fi_strerror", (void *)&libfabric.describe))
        error_format(&load_error, COLL_ERR_NETWORK,
                     "cannot load libfabric (%s): install libfabric1, and restart colld",
                     dlerror());
}

coll_status libfabric_load(struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, libfabric_load_once);
    if (load_error.status != COLL_OK)
        *err = load_error;
    return load_error.status;
}

void fabric_append_lock_limit(char *text, size_t size, uint64_t enough)
{
    struct rlimit limit;
    if (!getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur < enough)
        text_append(text, size, "%scolld may lock only %llu KiB: raise `ulimit -l` or LimitMEMLOCK",
                    *text ? "; " : "", (unsigned long long)(limit.rlim_cur / KIB));
}

const char *fabric_describe(int error, char text[NET_WHY_BYTES])
{
    snprintf(text, NET_WHY_BYTES, "%s", libfabric.describe(abs(error)));
    if (abs(error) == FI_ENOMEM || abs(error) == EPERM) /* the latter for a limit of 0 */
        fabric_append_lock_limit(text, NET_WHY_BYTES, RLIM_INFINITY);
    return text;
}

int fabric_open(struct fabric *fabric, const struct fi_info *info)
{
    *fabric = (struct fabric){.fd = epoll_create1(EPOLL_CLOEXEC)};
    if (fabric->fd < 0)
        return -errno;
    fabric->info = libfabric.copy_info(info);
    if (!fabric->info)
        return -FI_ENOMEM;
    int error = libfabric.open_fabric(fabric->info->fabric_attr, &fabric->fabric, NULL);
    return error ? error : fi_domain(fabric->fabric, fabric->info, &fabric->domain, NULL);
}

void fabric_close(struct fabric *fabric)
{
    close_fd(&fabric->fd);
    fabric_release(fabric->domain);
    fabric_release(fabric->fabric);
    if (fabric->info)
        libfabric.free_info(fabric->info);
}

coll_status fabric_explain(const struct fi_info *info, int error, struct error *err)
{
    char why[NET_WHY_BYTES];
    return error_set(err, COLL_ERR_NETWORK, "cannot open libfabric's provider \"%s\" on %s: %s",
                     info->fabric_attr->prov_name, info->domain_attr->name,
                     fabric_describe(error, why));
}

int fabric_watch(struct fabric *fabric, struct fid *queue, int operation)
{
    int fd = -1;
    int error = fi_control(queue, FI_GETWAIT, &fd);
    if (error)
        return error;
    struct epoll_event event = {.events = EPOLLIN};
    return epoll_ctl(fabric->fd, operation, fd, &event) < 0 ? -errno : 0;
}

int fabric_open_completions(struct fabric *fabric, enum fi_wait_obj wait, struct fid_cq **queue)
{
    struct fi_cq_attr attributes = {
        .size = COMPLETION_QUEUE_SIZE, .format = FI_CQ_FORMAT_DATA, .wait_obj = wait};
    struct fid_cq *opened = NULL;
    int error = fi_cq_open(fabric->domain, &attributes, &opened, NULL);
    if (error)
        return error;
    if (wait == FI_WAIT_FD && (error = fabric_watch(fabric, &opened->fid, EPOLL_CTL_ADD)))
        fabric_release(opened);
    *queue = opened;
    return error;
}

static int register_with_key(struct fabric *fabric, struct fid_ep *endpoint,
                             const struct link_buffer *buffer, uint64_t access, uint64_t key,
                             struct fid_mr **region)
{
    struct iovec range = {buffer->data, buffer->bytes};
    struct fi_mr_attr attributes = {
        .mr_iov = &range, .iov_count = 1, .access = access, .requested_key = key};
    if (buffer->memory != NET_MEMORY_HOST) {
        /* Without the capability a provider ignores iface, and would take it for host memory. */
        if (!(fabric->info->caps & FI_HMEM))
            return -FI_EOPNOTSUPP;
        attributes.iface = buffer->memory == NET_MEMORY_CUDA ? FI_HMEM_CUDA : FI_HMEM_ROCR;
        attributes.device.cuda = buffer->device; /* ROCr's ordinal has the same place */
    }
    struct fid_mr *registered = NULL;
    int error = fi_mr_regattr(fabric->domain, &attributes, 0, &registered);
    if (error)
        return error;
    if (endpoint && fabric_needs(fabric, FI_MR_ENDPOINT) &&
        ((error = fi_mr_bind(registered, &endpoint->fid, 0)) || (error = fi_mr_enable(registered))))
        fabric_release(registered);
    *region = registered;
    return error;
}

static int register_with_random_key(struct fabric *fabric, struct fid_ep *endpoint,
                                    const struct link_buffer *buffer, uint64_t access,
                                    struct fid_mr **region)
{
    int error = -FI_ENOKEY; /* the key is taken */
    *region = NULL;
    for (int i = 0; i < KEY_ATTEMPTS && error == -FI_ENOKEY; i++) {
        uint64_t key = random_take(&fabric->random, fabric->info->domain_attr->mr_key_size);
        error = register_with_key(fabric, endpoint, buffer, access, key, region);
    }
    /* To the callers of a link, -EAGAIN promises an event. */
    return error == -FI_EAGAIN ? -FI_ENOMEM : error;
}

int fabric_register_target(struct fabric *fabric, struct fid_ep *endpoint,
                           const struct link_buffer *buffer, struct link_target *target,
                           struct fid_mr **region)
{
    int error = register_with_random_key(fabric, endpoint, buffer, FI_REMOTE_WRITE, region);
    if (error)
        return error;
    target->address = fabric_needs(fabric, FI_MR_VIRT_ADDR) ? (uintptr_t)buffer->data : 0;
    target->key = fi_mr_key(*region);
    return 0;
}

int fabric_register_target_again(struct fabric *fabric, struct fid_ep *endpoint,
                                 const struct link_buffer *buffer, uint64_t key,
                                 struct fid_mr **region)
{
    return register_with_key(fabric, endpoint, buffer, FI_REMOTE_WRITE, key, region);
}

int fabric_register_local(struct fabric *fabric, struct fid_ep *endpoint,
                          const struct link_buffer *buffer, uint64_t access, struct fid_mr **region)
{
    *region = NULL;
    if (buffer->memory == NET_MEMORY_HOST && !fabric_needs(fabric, FI_MR_LOCAL))
        return 0;
    return register_with_random_key(fabric, endpoint, buffer, access, region);
}

bool fabric_reaches(struct fabric *fabric, const struct link_buffer *buffer)
{
    struct fid_mr *region = NULL;
    int error = register_with_random_key(fabric, NULL, buffer, FI_WRITE | FI_REMOTE_WRITE, &region);
    fabric_release(region);
    return !error;
}
