/*
 * A libfabric.so.1 for the daemon: the real one, which also offers its tcp endpoints as "verbs".
 * These do not open while the file $COLLD_TEST_BROKEN exists, and register no more at a time than
 * may be locked. With $COLLD_TEST_RESCAN it poses as release 2.2, and finds them only in a rescan
 * that follows the making of that file. It refuses any API version but the one that colld should
 * ask for.
 */
#include "daemon/net/ofi/fabric.h"

#include <string.h>
#include <sys/resource.h>

#define EXPORTED __attribute__((visibility("default")))
#define RESCAN_FLAG (1ULL << 35)

static struct fi_ops_fabric real_fabric, our_fabric;
static struct fi_ops_mr real_memory, our_memory;

__attribute__((constructor)) static void start(void)
{
    if (libfabric_load(&(struct error){0}))
        abort();
}

static bool file_exists(const char *variable)
{
    const char *path = getenv(variable);
    return path && !access(path, F_OK);
}

static void provider_rename(struct fi_fabric_attr *attributes, const char *name)
{
    free(attributes->prov_name);
    attributes->prov_name = strdup(name);
}

static int region_open(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
                       struct fid_mr **region)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) || attributes->mr_iov->iov_len > limit.rlim_cur)
        return -FI_ENOMEM;
    return real_memory.regattr(domain, attributes, flags, region);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    int error = real_fabric.domain(fabric, info, domain, context);
    if (error)
        return error;
    our_memory = real_memory = *(*domain)->mr;
    our_memory.regattr = region_open;
    (*domain)->mr = &our_memory;
    return 0;
}

EXPORTED uint32_t fi_version(void)
{
    return getenv("COLLD_TEST_RESCAN") ? FI_VERSION(2, 2) : libfabric.version();
}

EXPORTED int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                        const struct fi_info *hints, struct fi_info **found)
{
    static bool scanned;
    if (version != min_u64(fi_version(), FI_VERSION(1, 18)))
        return -FI_ENOSYS;
    version = (uint32_t)min_u64(version, libfabric.version());
    if (!hints || strcmp(hints->fabric_attr->prov_name, "verbs") != 0)
        return libfabric.get_info(version, node, service, flags, hints, found);
    if (flags & RESCAN_FLAG)
        scanned = file_exists("COLLD_TEST_RESCAN");
    if ((flags & RESCAN_FLAG) || (getenv("COLLD_TEST_RESCAN") && !scanned))
        return -FI_ENODATA;
    struct fi_info *plain = libfabric.copy_info(hints);
    provider_rename(plain->fabric_attr, "tcp");
    int error = libfabric.get_info(version, node, service, flags, plain, found);
    libfabric.free_info(plain);
    for (struct fi_info *info = error ? NULL : *found; info; info = info->next)
        provider_rename(info->fabric_attr, "verbs");
    return error;
}

EXPORTED int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    if (strcmp(attr->prov_name, "verbs") != 0)
        return libfabric.open_fabric(attr, fabric, context);
    if (file_exists("COLLD_TEST_BROKEN"))
        return -FI_EACCES;
    provider_rename(attr, "tcp");
    int error = libfabric.open_fabric(attr, fabric, context);
    if (error)
        return error;
    our_fabric = real_fabric = *(*fabric)->ops;
    our_fabric.domain = domain_open;
    (*fabric)->ops = &our_fabric;
    return 0;
}

EXPORTED struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return libfabric.copy_info(info);
}

EXPORTED void fi_freeinfo(struct fi_info *info)
{
    libfabric.free_info(info);
}

EXPORTED const char *fi_strerror(int errnum)
{
    return libfabric.describe(errnum);
}
