#include "daemon/net/fabric.h"

#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/epoll.h>

#define LIBRARY "libfabric.so.1"
#define API_VERSION FI_VERSION(1, 11)
#define DEFAULT_PROVIDER "tcp"
#define COMPLETION_QUEUE_SIZE 8192
#define KEY_ATTEMPTS 8

static bool symbol_load(void *library, const char *name, void *function)
{
    void *symbol = dlsym(library, name);
    memcpy(function, (const void *)&symbol, sizeof(symbol));
    return symbol != NULL;
}

/* The library stays loaded: providers leave threads and exit handlers behind. */
static coll_status fabric_load(struct fabric *fabric, struct fault *fault)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (library && symbol_load(library, "fi_getinfo", (void *)&fabric->get_info) &&
        symbol_load(library, "fi_dupinfo", (void *)&fabric->copy_info) &&
        symbol_load(library, "fi_freeinfo", (void *)&fabric->free_info) &&
        symbol_load(library, "fi_fabric", (void *)&fabric->open_fabric) &&
        symbol_load(library, "fi_strerror", (void *)&fabric->describe))
        return COLL_OK;
    return fault_set(fault, COLL_ERR_NETWORK, "cannot load libfabric (%s): install libfabric1",
                     dlerror());
}

/* Copies the address without its port. Returns its length, or 0 if it names no one interface. */
static socklen_t source_from(const struct sockaddr *local, struct sockaddr_storage *source)
{
    if (local->sa_family == AF_INET) {
        struct sockaddr_in *v4 = memcpy(source, local, sizeof(*v4));
        v4->sin_port = 0;
        return v4->sin_addr.s_addr == htonl(INADDR_ANY) ? 0 : sizeof(*v4);
    }
    if (local->sa_family == AF_INET6) {
        struct sockaddr_in6 *v6 = memcpy(source, local, sizeof(*v6));
        v6->sin6_port = 0;
        return IN6_IS_ADDR_UNSPECIFIED(&v6->sin6_addr) ? 0 : sizeof(*v6);
    }
    return 0;
}

static void hints_fill(struct fi_info *hints, enum fi_ep_type type)
{
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = type;
    hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_WAW;
    hints->rx_attr->msg_order = hints->tx_attr->msg_order;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->cq_data_size = sizeof(uint32_t);
}

static int fabric_query(struct fabric *fabric, struct sockaddr_storage *source, socklen_t length,
                        enum fi_ep_type type, char *provider)
{
    struct fi_info *hints = fabric->copy_info(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints_fill(hints, type);
    hints->addr_format = source->ss_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
    hints->src_addr = source;
    hints->src_addrlen = length;
    hints->fabric_attr->prov_name = provider;

    int error = fabric->get_info(API_VERSION, NULL, NULL, 0, hints, &fabric->info);
    hints->src_addr = NULL;
    hints->fabric_attr->prov_name = NULL;
    fabric->free_info(hints);
    return error;
}

static coll_status fabric_choose(struct fabric *fabric, struct sockaddr_storage *source,
                                 socklen_t length, enum fi_ep_type type, struct fault *fault)
{
    /* libfabric applies FI_PROVIDER by itself. */
    const char *chosen = getenv("FI_PROVIDER");
    char fallback[] = DEFAULT_PROVIDER;
    int error = fabric_query(fabric, source, length, type, chosen ? NULL : fallback);
    if (!error)
        return COLL_OK;

    char host[NI_MAXHOST] = "this address";
    getnameinfo((struct sockaddr *)source, length, host, sizeof(host), NULL, 0, NI_NUMERICHOST);
    return fault_set(fault, COLL_ERR_NETWORK,
                     "libfabric's provider \"%s\" has no suitable endpoint on %s (%s): see "
                     "`fi_info`, and choose a provider with FI_PROVIDER",
                     chosen ? chosen : fallback, host, fabric->describe(-error));
}

static int fabric_watch(struct fabric *fabric, struct fid *queue)
{
    int fd = -1;
    int error = fi_control(queue, FI_GETWAIT, &fd);
    if (error)
        return error;
    struct epoll_event event = {.events = EPOLLIN};
    return epoll_ctl(fabric->fd, EPOLL_CTL_ADD, fd, &event) < 0 ? -errno : 0;
}

static int fabric_open_objects(struct fabric *fabric)
{
    struct fi_eq_attr events = {.wait_obj = FI_WAIT_FD};
    struct fi_cq_attr completions = {
        .size = COMPLETION_QUEUE_SIZE, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};

    fabric->fd = epoll_create1(EPOLL_CLOEXEC);
    if (fabric->fd < 0)
        return -errno;
    int error = fabric->open_fabric(fabric->info->fabric_attr, &fabric->fabric, NULL);
    if (!error)
        error = fi_eq_open(fabric->fabric, &events, &fabric->events, NULL);
    if (!error)
        error = fi_domain(fabric->fabric, fabric->info, &fabric->domain, NULL);
    if (!error)
        error = fi_cq_open(fabric->domain, &completions, &fabric->completions, NULL);
    if (!error)
        error = fabric_watch(fabric, &fabric->events->fid);
    return error ? error : fabric_watch(fabric, &fabric->completions->fid);
}

coll_status fabric_open(struct fabric *fabric, const struct sockaddr *local, enum fi_ep_type type,
                        struct fault *fault)
{
    *fabric = (struct fabric){.fd = -1};
    struct sockaddr_storage source = {0};
    socklen_t length = source_from(local, &source);
    if (length == 0)
        return fault_set(fault, COLL_ERR_INVALID,
                         "links need the IPv4 or IPv6 address of one interface, not a wildcard");

    coll_status status = fabric_load(fabric, fault);
    if (status == COLL_OK)
        status = fabric_choose(fabric, &source, length, type, fault);
    if (status != COLL_OK)
        return status;
    int error = fabric_open_objects(fabric);
    if (error)
        return fault_set(fault, COLL_ERR_NETWORK, "cannot open libfabric's provider \"%s\": %s",
                         fabric->info->fabric_attr->prov_name, fabric->describe(-error));
    return COLL_OK;
}

void fabric_close(struct fabric *fabric)
{
    close_fd(&fabric->fd);
    fabric_release(fabric->completions);
    fabric_release(fabric->domain);
    fabric_release(fabric->events);
    fabric_release(fabric->fabric);
    if (fabric->info)
        fabric->free_info(fabric->info);
}

int fabric_register(struct fabric *fabric, void *data, size_t bytes, uint64_t access,
                    struct fid_mr **region)
{
    int error = -FI_ENOKEY; /* the key is taken */
    for (int i = 0; i < KEY_ATTEMPTS && error == -FI_ENOKEY; i++) {
        uint64_t key = random_take(&fabric->random, fabric->info->domain_attr->mr_key_size);
        error = fi_mr_reg(fabric->domain, data, bytes, access, 0, key, 0, region, NULL);
    }
    if (error)
        *region = NULL;
    return error;
}

int fabric_register_local(struct fabric *fabric, void *data, size_t bytes, uint64_t access,
                          struct fid_mr **region)
{
    *region = NULL;
    if (!(fabric->info->domain_attr->mr_mode & FI_MR_LOCAL))
        return 0;
    return fabric_register(fabric, data, bytes, access, region);
}

bool fabric_may_sleep(struct fabric *fabric)
{
    struct fid *queues[] = {&fabric->events->fid, &fabric->completions->fid};
    return fi_trywait(fabric->fabric, queues, ARRAY_SIZE(queues)) == FI_SUCCESS;
}
