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
#ifdef FABRIC_FALLBACK /* The wheel's. The system's comes first, since it knows the node's NICs.   \
                        */
    library = library ? library : dlopen(FABRIC_FALLBACK, RTLD_NOW | RTLD_LOCAL);
#endif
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

const char *fabric_describe_completion(struct fid_cq *queue, const struct fi_cq_err_entry *entry,
                                       char text[NET_WHY_BYTES])
{
    char room[NET_WHY_BYTES] = "";
    fabric_describe(entry->err ? entry->err : FI_EIO, text);
    const char *detail =
        entry->prov_errno && abs(entry->prov_errno) != abs(entry->err)
            ? fi_cq_strerror(queue, entry->prov_errno, entry->err_data, room, sizeof(room))
            : NULL;
    if (detail && *detail)
        text_append(text, NET_WHY_BYTES, ": %s", detail);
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
        .size = FABRIC_QUEUE_SIZE, .format = FI_CQ_FORMAT_DATA, .wait_obj = wait};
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
                             const struct net_buffer *buffer, uint64_t access, uint64_t key,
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

int fabric_register(struct fabric *fabric, struct fid_ep *endpoint, const struct net_buffer *buffer,
                    uint64_t access, struct fid_mr **region)
{
    int error = -FI_ENOKEY; /* the key is taken */
    *region = NULL;
    for (int i = 0; i < KEY_ATTEMPTS && error == -FI_ENOKEY; i++)
        error = register_with_key(fabric, endpoint, buffer, access,
                                  random_number(fabric->info->domain_attr->mr_key_size), region);
    return error;
}

int fabric_register_local(struct fabric *fabric, struct fid_ep *endpoint, void *data, size_t bytes,
                          struct fid_mr **region)
{
    *region = NULL;
    if (!fabric_needs(fabric, FI_MR_LOCAL))
        return 0;
    return fabric_register(fabric, endpoint, &(struct net_buffer){.data = data, .bytes = bytes},
                           FI_SEND | FI_RECV, region);
}
