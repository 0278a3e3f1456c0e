#include "tests/daemon/net/strict.h"

#include "daemon/net/ofi/fabric.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define ADDRESS_MASK (((uint64_t)1 << 48) - 1)
#define require(condition) ((condition) ? (void)0 : refuse(#condition))

/*
 * The modes are those of the providers' sources. Messages are far shorter than theirs, so that
 * writes take several steps, and keys are long enough to hold an address. cxi's writes carry no
 * data by default.
 */
static const struct manner {
    const char *name;
    int memory_mode;
    size_t message_bytes, inject_bytes, write_data_bytes;
    bool unordered;
} manners[] = {
    {"verbs", FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 100 * KIB, 0, 4,
     false},
    {"efa", FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, MIB, 512, 4, true},
    {"cxi", FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 48 * KIB, 192, 0, true},
};
static const struct manner *manner;

/* The provider's own, and ours in their place. All its objects of one kind have the same. */
static struct tables {
    struct libfabric library;
    struct fi_ops_fabric fabric;
    struct fi_ops_domain domain;
    struct fi_ops_mr memory;
    struct fi_ops_cq queue;
    struct fi_ops endpoint;
    struct fi_ops_msg messages;
    struct fi_ops_rma writes;
} real, ours;
static struct fi_domain_attr real_domain;
static strict_locator *locate;

#define replace(table, kind, ...)                                                                  \
    do {                                                                                           \
        struct tables *const both[] = {&real, &ours};                                              \
        for (size_t i = 0; i < 2 && !ours.kind.size; i++)                                          \
            both[i]->kind = *(table);                                                              \
        ours.kind.size = sizeof(ours.kind);                                                        \
        __VA_ARGS__;                                                                               \
        (table) = &ours.kind;                                                                      \
    } while (0)

struct region {
    struct fid_mr shown;
    struct fid_mr *real;
    uintptr_t base;
    size_t bytes;
    uint64_t access;
    struct fid *endpoint; /* whose context counts the regions that are bound to it */
    bool enabled;
    uint64_t key;
};

static void refuse(const char *rule)
{
    fprintf(stderr, "a provider like %s requires: %s\n", manner->name, rule);
    abort();
}

static void *locate_by_bit(const void *address, int *device)
{
    *device = (uintptr_t)address & STRICT_GPU_BIT ? STRICT_GPU_DEVICE : -1;
    return (void *)((uintptr_t)address & ~STRICT_GPU_BIT);
}

static void *host_address(const void *address)
{
    return locate(address, &(int){0});
}

static int device_of(const void *address)
{
    int device = -1;
    locate(address, &device);
    return device;
}

static bool is_full(void)
{
    static _Atomic uint64_t calls;
    return hash_mix(1, calls++) % 8 == 0;
}

static int region_close(struct fid *fid)
{
    struct region *region = (struct region *)fid;
    if (region->endpoint)
        --*(size_t *)region->endpoint->context;
    int error = fi_close(&region->real->fid);
    free(region);
    return error;
}

static int region_bind(struct fid *fid, struct fid *endpoint, UNUSED uint64_t flags)
{
    require(manner->memory_mode & FI_MR_ENDPOINT);
    ((struct region *)fid)->endpoint = endpoint;
    ++*(size_t *)endpoint->context;
    return 0;
}

static int region_control(struct fid *fid, int command, UNUSED void *argument)
{
    struct region *region = (struct region *)fid;
    require(command == FI_ENABLE && region->endpoint);
    region->enabled = true;
    region->shown.key = region->key;
    return 0;
}

/* A key of the provider's holds the region's address, so that a writer can find the offset. */
static int region_open(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
                       struct fid_mr **shown)
{
    static struct fi_ops functions = {.size = sizeof(functions),
                                      .close = region_close,
                                      .bind = region_bind,
                                      .control = region_control};
    static _Atomic uint64_t serial;
    uintptr_t base = (uintptr_t)attributes->mr_iov->iov_base;
    if (attributes->iface != FI_HMEM_SYSTEM && attributes->iface != FI_HMEM_CUDA)
        return -FI_ENOSYS;
    require(device_of((void *)base) ==
            (attributes->iface == FI_HMEM_CUDA ? attributes->device.cuda : -1));

    struct iovec range = {host_address((void *)base), attributes->mr_iov->iov_len};
    struct fi_mr_attr plain = {.mr_iov = &range, .iov_count = 1, .access = attributes->access};
    plain.requested_key = (serial++ & INT16_MAX) << 48 | (base & ADDRESS_MASK);
    struct fid_mr *registered = NULL;
    int error = real.memory.regattr(domain, &plain, flags, &registered);
    struct region *region = error ? NULL : malloc(sizeof(*region));
    if (!region)
        return error ? error : -FI_ENOMEM;
    bool enabled = !(manner->memory_mode & FI_MR_ENDPOINT);
    *region = (struct region){.shown = {.fid = {.ops = &functions},
                                        .mem_desc = region,
                                        .key = enabled ? plain.requested_key : FI_KEY_NOTAVAIL},
                              .real = registered,
                              .base = base,
                              .bytes = range.iov_len,
                              .access = attributes->access,
                              .enabled = enabled,
                              .key = plain.requested_key};
    *shown = &region->shown;
    return 0;
}

/* Returns false for -FI_EAGAIN. */
static bool operation_check(struct fid_ep *endpoint, const void *data, size_t bytes,
                            const struct region *region, uint64_t access, void *context)
{
    require(bytes <= manner->message_bytes);
    require(region || !((manner->memory_mode & FI_MR_LOCAL) || device_of(data) >= 0));
    if (region) {
        require(region->enabled && (region->access & access));
        require(!region->endpoint || region->endpoint == &endpoint->fid);
        require(range_fits((uintptr_t)data - region->base, bytes, region->bytes));
    }
    memset(context, 0xee, sizeof(struct fi_context2));
    return !is_full();
}

static ssize_t strict_receive(struct fid_ep *endpoint, void *data, size_t bytes, void *region,
                              fi_addr_t from, void *context)
{
    if (!operation_check(endpoint, data, bytes, region, FI_RECV, context))
        return -FI_EAGAIN;
    return real.messages.recv(endpoint, data, bytes, NULL, from, context);
}

static ssize_t strict_send(struct fid_ep *endpoint, const void *data, size_t bytes, void *region,
                           fi_addr_t to, void *context)
{
    if (!operation_check(endpoint, data, bytes, region, FI_SEND, context))
        return -FI_EAGAIN;
    return real.messages.send(endpoint, data, bytes, NULL, to, context);
}

static ssize_t strict_inject(struct fid_ep *endpoint, const void *data, size_t bytes, fi_addr_t to)
{
    require(bytes <= manner->inject_bytes);
    return is_full() ? -FI_EAGAIN : real.messages.inject(endpoint, data, bytes, to);
}

static ssize_t strict_write_message(struct fid_ep *endpoint, const struct fi_msg_rma *message,
                                    uint64_t flags)
{
    struct iovec range = *message->msg_iov;
    struct fi_rma_iov target = *message->rma_iov;
    require(manner->write_data_bytes || !(flags & FI_REMOTE_CQ_DATA));
    if (!operation_check(endpoint, range.iov_base, range.iov_len, *message->desc, FI_WRITE,
                         message->context))
        return -FI_EAGAIN;
    range.iov_base = host_address(range.iov_base);
    if (manner->memory_mode & FI_MR_VIRT_ADDR)
        target.addr = (target.addr & ADDRESS_MASK) - (target.key & ADDRESS_MASK);
    struct fi_msg_rma plain = *message;
    plain.msg_iov = &range;
    plain.rma_iov = &target;
    plain.desc = (void *[]){NULL};
    return real.writes.writemsg(endpoint, &plain, flags);
}

static ssize_t write_with(struct fid_ep *endpoint, struct iovec range, void *region,
                          uint64_t imm_data, struct fi_rma_iov target, void *context,
                          uint64_t flags)
{
    struct fi_msg_rma message = {&range, &region, 1, 0, &target, 1, context, imm_data};
    return strict_write_message(endpoint, &message, FI_COMPLETION | flags);
}

static ssize_t strict_write(struct fid_ep *endpoint, const void *data, size_t bytes, void *region,
                            UNUSED fi_addr_t to, uint64_t address, uint64_t key, void *context)
{
    return write_with(endpoint, (struct iovec){(void *)data, bytes}, region, 0,
                      (struct fi_rma_iov){address, bytes, key}, context, 0);
}

static ssize_t strict_write_data(struct fid_ep *endpoint, const void *data, size_t bytes,
                                 void *region, uint64_t imm_data, UNUSED fi_addr_t to,
                                 uint64_t address, uint64_t key, void *context)
{
    return write_with(endpoint, (struct iovec){(void *)data, bytes}, region, (uint32_t)imm_data,
                      (struct fi_rma_iov){address, bytes, key}, context, FI_REMOTE_CQ_DATA);
}

static ssize_t queue_read(struct fid_cq *queue, void *buffer, size_t room)
{
    struct fi_cq_data_entry *entries = buffer;
    ssize_t count = real.queue.read(queue, buffer, room);
    for (ssize_t i = 0; manner->unordered && i < count / 2; i++) {
        struct fi_cq_data_entry swapped = entries[i];
        entries[i] = entries[count - 1 - i];
        entries[count - 1 - i] = swapped;
    }
    return count;
}

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attributes,
                      struct fid_cq **queue, void *context)
{
    int error = real.domain.cq_open(domain, attributes, queue, context);
    if (!error)
        replace((*queue)->ops, queue, ours.queue.read = queue_read);
    return error;
}

static int endpoint_close(struct fid *endpoint)
{
    size_t *bound_regions = endpoint->context;
    require(*bound_regions == 0);
    int error = real.endpoint.close(endpoint);
    free(bound_regions);
    return error;
}

static struct fi_info *info_unmask(const struct fi_info *info)
{
    struct fi_info *plain = libfabric.copy_info(info);
    plain->caps &= ~FI_HMEM;
    plain->domain_attr->mr_mode = real_domain.mr_mode;
    plain->domain_attr->mr_key_size = real_domain.mr_key_size;
    plain->domain_attr->cq_data_size = real_domain.cq_data_size;
    plain->tx_attr->inject_size = max_u64(plain->tx_attr->inject_size, 64);
    plain->ep_attr->max_msg_size = SIZE_MAX;
    return plain;
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint,
                         UNUSED void *context)
{
    struct fi_info *plain = info_unmask(info);
    plain->handle = info->handle;
    size_t *bound_regions = calloc(1, sizeof(*bound_regions));
    int error = real.domain.endpoint(domain, plain, endpoint, bound_regions);
    libfabric.free_info(plain);
    if (error) {
        free(bound_regions);
        return error;
    }
    replace((*endpoint)->fid.ops, endpoint, ours.endpoint.close = endpoint_close);
    replace((*endpoint)->msg, messages, ours.messages.recv = strict_receive,
            ours.messages.send = strict_send, ours.messages.inject = strict_inject);
    replace((*endpoint)->rma, writes, ours.writes.writemsg = strict_write_message,
            ours.writes.write = strict_write, ours.writes.writedata = strict_write_data);
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    struct fi_info *plain = info_unmask(info);
    int error = real.fabric.domain(fabric, plain, domain, context);
    libfabric.free_info(plain);
    require(!error);
    replace((*domain)->mr, memory, ours.memory.regattr = region_open);
    replace((*domain)->ops, domain, ours.domain.endpoint = endpoint_open,
            ours.domain.cq_open = queue_open);
    return 0;
}

static int listener_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **listener,
                         void *context)
{
    struct fi_info *plain = info_unmask(info);
    int error = real.fabric.passive_ep(fabric, plain, listener, context);
    libfabric.free_info(plain);
    return error;
}

static int strict_open_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric,
                              void *context)
{
    int error = real.library.open_fabric(attributes, fabric, context);
    if (!error)
        replace((*fabric)->ops, fabric, ours.fabric.domain = domain_open,
                ours.fabric.passive_ep = listener_open);
    return error;
}

static int strict_get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                           const struct fi_info *hints, struct fi_info **found)
{
    int memory_mode = manner->memory_mode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
    if ((memory_mode & ~hints->domain_attr->mr_mode) || !(hints->mode & FI_CONTEXT2) ||
        (manner->unordered && (hints->domain_attr->cq_data_size || hints->tx_attr->msg_order)))
        return -FI_ENODATA;
    struct fi_info *plain = libfabric.copy_info(hints);
    plain->caps &= ~FI_HMEM;
    plain->domain_attr->mr_mode = 0;
    int error = real.library.get_info(version, node, service, flags, plain, found);
    libfabric.free_info(plain);
    for (struct fi_info *info = error ? NULL : *found; info; info = info->next) {
        real_domain = *info->domain_attr;
        info->caps |= hints->caps & FI_HMEM;
        info->domain_attr->mr_mode = memory_mode;
        info->domain_attr->mr_key_size = sizeof(uint64_t);
        info->domain_attr->cq_data_size = manner->write_data_bytes;
        info->ep_attr->max_msg_size = manner->message_bytes;
        info->tx_attr->inject_size = manner->inject_bytes;
    }
    return error;
}

void strict_install(const char *name, strict_locator *locator)
{
    struct error err;
    for (size_t i = 0; i < ARRAY_SIZE(manners); i++)
        if (strcmp(manners[i].name, name) == 0)
            manner = &manners[i];
    if (!manner || libfabric_load(&err) != COLL_OK)
        abort();
    locate = locator ? locator : locate_by_bit;
    real.library = libfabric;
    libfabric.get_info = strict_get_info;
    libfabric.open_fabric = strict_open_fabric;
}

bool strict_is_installed(void)
{
    return manner != NULL;
}
