#include "daemon/net/rails/rails.h"

#include "base/text.h"
#include "daemon/net/interfaces/interface_list.h"
#include "daemon/net/ofi/port.h"
#include "daemon/net/ofi/provider.h"
#include "daemon/net/rails/hardware.h"
#include "daemon/net/tcp/tcp.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

#define BITS_PER_MEGABIT 1000000
/* One thread moves at least this much over TCP. */
#define MEGABITS_PER_STREAM 12500
#define MEGABITS_PER_SEALED_STREAM 8500
#define USUAL_MEGABITS 50000 /* where the speed is unknown */
#define MOST_STREAMS 8
#define CORES_PER_STREAM 4
#define NAMES_BYTES 160
#define ENOUGH_LOCKED_BYTES (1024 * MIB)

/* One attempt to open a provider's rails. */
struct search {
    struct rails *rails;
    const struct link_events *events;
    void *context;
    bool gpu_memory;
    const char *interfaces, *trusted;
    uint32_t streams;

    char seen[NAMES_BYTES];    /* the rails that were passed over */
    char surplus[NAMES_BYTES]; /* those that were wanted after the last place had been taken */
    struct error err;          /* why the last one would not open */
    struct error rdma_err;     /* the same, of the RDMA providers that were given up */
    bool rdma_excluded;        /* `interfaces` ruled out the cards that they offer */
    bool rescanned;
};

/* Adds it once, or an ellipsis when there is no more room. */
static void names_add(char names[NAMES_BYTES], const char *name)
{
    size_t length = strlen(name);
    for (const char *at = names; *at; at += strcspn(at, ","), at += strspn(at, ", "))
        if (strcspn(at, ",") == length && strncmp(at, name, length) == 0)
            return;
    bool fits = strlen(names) + length + sizeof(", , ...") <= NAMES_BYTES;
    if (!strstr(names, "..."))
        text_append(names, NAMES_BYTES, "%s%s", *names ? ", " : "", fits ? name : "...");
}

static bool info_uses_ip(const struct fi_info *info)
{
    return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
           info->addr_format == FI_SOCKADDR_IN6;
}

/* Twins come late, so that they never take another interface's place. */
enum pass { PASS_NAMED, PASS_IPV4, PASS_OTHERS, PASS_TWINS, PASS_LOOPBACK };

/* As bits: the rails that are open on that interface. */
static uint32_t rails_on(const struct rails *rails, const struct fi_info *info,
                         const struct interface *interface)
{
    uint32_t found = 0;
    for (uint32_t i = 0; i < rails->info.rail_count; i++)
        if (strcmp(rails->info.rails[i].name, info->domain_attr->name) == 0 &&
            strcmp(rails->of[i].interface.name, interface->name) == 0)
            found |= 1U << i;
    return found;
}

/* An interface is one rail in each IP family, unless more of its addresses were named. */
static bool rails_have(const struct rails *rails, const struct fi_info *info,
                       const struct interface *interface, enum pass pass)
{
    uint32_t on = rails_on(rails, info, interface);
    for (uint32_t i = 0; i < rails->info.rail_count; i++) {
        const struct host *other = &rails->of[i].interface.host;
        if ((on >> i & 1) && (pass != PASS_NAMED || host_equal(other, &interface->host)) &&
            (pass != PASS_TWINS || other->family == interface->host.family))
            return true;
    }
    return false;
}

static void rail_describe(const struct rails *rails, const struct rail *rail,
                          const struct fi_info *info, struct net_rail *shown)
{
    const struct fid_nic *nic = info->nic;
    snprintf(shown->name, sizeof(shown->name), "%s", info->domain_attr->name);
    rails_show(rails, &rail->port->address, shown->address);
    memcpy(shown->pci_address, rail->interface.pci_address, sizeof(shown->pci_address));
    shown->megabits = rail->interface.megabits;
    if (nic && nic->link_attr && nic->link_attr->speed)
        shown->megabits = (uint32_t)(nic->link_attr->speed / BITS_PER_MEGABIT);
    if (nic && nic->bus_attr && nic->bus_attr->bus_type == FI_BUS_PCI) {
        const struct fi_pci_attr *pci = &nic->bus_attr->attr.pci;
        snprintf(shown->pci_address, sizeof(shown->pci_address), "%04x:%02x:%02x.%x",
                 pci->domain_id, pci->bus_id, pci->device_id, pci->function_id);
    }
}

coll_status rail_open_port(const struct rail *rail, const struct link_events *events, void *context,
                           struct link_port **port, struct error *err)
{
    const struct fi_info *info = rail->offer;
    if (!info)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for a network port");
    if (provider_is_plain_tcp(info))
        return tcp_open(info->src_addr, (socklen_t)info->src_addrlen, events, context, port, err);
    link_opener *open = info->ep_attr->type == FI_EP_MSG ? connected_open : connectionless_open;
    return open(info, events, context, port, err);
}

static void search_open(struct search *search, const struct fi_info *info,
                        const struct interface *interface, uint32_t twins)
{
    struct rails *rails = search->rails;
    struct net_info *all = &rails->info;
    const char *provider = info->fabric_attr->prov_name;
    if (all->rail_count > 0 &&
        (strcmp(all->provider, provider) != 0 || rails->use_ip != info_uses_ip(info)))
        return;
    if (all->rail_count == NET_MAX_RAILS) {
        if (!twins)
            names_add(search->surplus, info->domain_attr->name);
        return;
    }
    struct rail *rail = &rails->of[all->rail_count];
    *rail = (struct rail){search->context, all->rail_count, NULL,
                          *interface,      twins,           libfabric.copy_info(info)};
    all->connected = info->ep_attr->type == FI_EP_MSG;
    if (rail_open_port(rail, search->events, rail, &rail->port, &search->err) != COLL_OK) {
        libfabric.free_info(rail->offer);
        return;
    }
    snprintf(all->provider, sizeof(all->provider), "%s", provider);
    all->gpu_memory = rail->port->fabric && (info->caps & FI_HMEM);
    rails->use_ip = info_uses_ip(info);
    enum interface_choice trust =
        interface_list_choose(search->trusted, info->domain_attr->name, interface);
    all->rails[all->rail_count].trusted =
        *search->trusted && (trust == INTERFACE_LISTED || trust == INTERFACE_ALLOWED);
    rail_describe(rails, rail, info, &all->rails[all->rail_count++]);
}

static uint32_t search_count_streams(const struct search *search, const struct net_rail *rail,
                                     uint32_t nics)
{
    cpu_set_t cores;
    if (search->streams || sched_getaffinity(0, sizeof(cores), &cores))
        return search->streams;
    uint64_t wanted = divide_up(rail->megabits ? rail->megabits : USUAL_MEGABITS,
                                rail->trusted ? MEGABITS_PER_STREAM : MEGABITS_PER_SEALED_STREAM);
    return (uint32_t)min_u64(min_u64(wanted, MOST_STREAMS),
                             (uint64_t)CPU_COUNT(&cores) / CORES_PER_STREAM / nics);
}

/* TCP takes processor time, so a fast interface becomes several rails. */
static void search_add_streams(struct search *search)
{
    struct rails *rails = search->rails;
    uint32_t first_count = rails->info.rail_count, nics = 0;
    for (uint32_t i = 0; i < first_count; i++)
        nics += !rails->of[i].twins && !(rails->of[i].interface.flags & IFF_POINTOPOINT) &&
                (*rails->info.rails[i].pci_address || i == 0);
    for (uint32_t stream = 1; stream < NET_MAX_RAILS; stream++)
        for (uint32_t i = 0; i < first_count && rails->info.rail_count < NET_MAX_RAILS; i++)
            if (!rails->of[i].twins &&
                stream < search_count_streams(search, &rails->info.rails[i], max_u64(nics, 1)))
                search_open(search, rails->of[i].offer, &rails->of[i].interface, 0);
}

static bool search_wants(const struct search *search, const struct fi_info *info,
                         const struct interface *interface, enum pass pass)
{
    /* It has no interfaces to choose from, and nothing leaves the node. */
    if (strcmp(info->fabric_attr->prov_name, "shm") == 0)
        return pass == PASS_OTHERS;
    enum interface_choice choice =
        interface_list_choose(search->interfaces, info->domain_attr->name, interface);
    if (choice == INTERFACE_EXCLUDED)
        return false;
    if (pass == PASS_NAMED)
        return interface->name[0] != '\0';
    if ((pass == PASS_IPV4 && interface->host.family != AF_INET) ||
        (pass == PASS_TWINS && (interface->flags & IFF_LOOPBACK)) ||
        (info_uses_ip(info) &&
         (!(interface->flags & IFF_RUNNING) || host_is_link_local(&interface->host))))
        return false;
    if (choice != INTERFACE_ALLOWED)
        return choice == INTERFACE_LISTED;
    return pass == PASS_LOOPBACK || !(interface->flags & IFF_LOOPBACK);
}

static void search_pass(struct search *search, const struct fi_info *list, enum pass pass)
{
    for (const struct fi_info *info = list; info; info = info->next) {
        struct interface interface;
        struct host host = host_from(info_uses_ip(info) ? info->src_addr : NULL, info->src_addrlen);
        interface_find(&host, &interface);
        if (!provider_suits(info) || rails_have(search->rails, info, &interface, pass))
            continue;
        if (search_wants(search, info, &interface, pass))
            search_open(search, info, &interface,
                        pass == PASS_TWINS ? rails_on(search->rails, info, &interface) : 0);
        else if (pass == PASS_OTHERS)
            names_add(search->seen, info->domain_attr->name);
    }
}

/* An interface's further addresses are offered only to a query that names them. */
static void search_named(struct search *search, const struct provider *provider)
{
    struct interface_entry entry;
    for (const char *rest = search->interfaces; interface_list_next(&rest, &entry);) {
        struct host host;
        struct interface interface;
        if (entry.excludes || !host_parse(entry.text, &host))
            continue;
        /* A cluster's one file may list every node's address, and a query takes milliseconds. */
        interface_find(&host, &interface);
        struct fi_info *named =
            *interface.name ? provider_query(provider, entry.text, search->gpu_memory) : NULL;
        search_pass(search, named, PASS_NAMED);
        libfabric.free_info(named);
    }
}

static bool search_provider(struct search *search, const struct provider *provider)
{
    struct fi_info *list = provider_query(provider, NULL, search->gpu_memory);
    if (!list)
        return false;
    if (info_uses_ip(list))
        search_named(search, provider);
    search_pass(search, list, PASS_IPV4);
    search_pass(search, list, PASS_OTHERS);
    if (search->rails->use_ip)
        search_pass(search, list, PASS_TWINS);
    if (search->rails->info.rail_count == 0)
        search_pass(search, list, PASS_LOOPBACK);
    libfabric.free_info(list);
    return search->rails->info.rail_count > 0;
}

static bool search_providers(struct search *search, const char *name)
{
    search->rescanned = (!name || provider_is_rdma(name)) && provider_rescan();
    if (name)
        return search_provider(search, &(struct provider){name, FI_EP_MSG}) ||
               search_provider(search, &(struct provider){name, FI_EP_RDM});
    for (const struct provider *provider = preferred_providers; provider->name; provider++) {
        search->rdma_excluded = *search->seen && *search->interfaces;
        if (search->err.status)
            search->rdma_err = search->err;
        search->err.status = COLL_OK;
        if (search_provider(search, provider))
            return true;
    }
    return false;
}

/* A list in FI_PROVIDER names no one provider, but libfabric hides the others by itself. */
static const char *provider_name(const struct net_options *options)
{
    if (options->provider && *options->provider)
        return options->provider;
    const char *name = getenv("FI_PROVIDER");
    return name && *name && !strpbrk(name, ",^") ? name : NULL;
}

static bool rails_match(const struct rails *rails, const struct interface_entry *entry)
{
    for (uint32_t i = 0; i < rails->info.rail_count; i++)
        if (interface_entry_matches(entry, rails->info.rails[i].name, &rails->of[i].interface))
            return true;
    return false;
}

static void search_warn_of_list(const struct search *search, struct net_info *info)
{
    if (*search->surplus) {
        snprintf(info->warning, sizeof(info->warning),
                 "colld uses at most %d network interfaces, and leaves out %s: choose with "
                 "`interfaces`",
                 NET_MAX_RAILS, search->surplus);
        return;
    }
    char unused[NAMES_BYTES] = "";
    struct interface_entry entry;
    for (const char *rest = search->interfaces; interface_list_next(&rest, &entry);)
        if (!entry.excludes && !rails_match(search->rails, &entry))
            names_add(unused, entry.text);
    if (*unused && strcmp(info->provider, "shm") != 0)
        snprintf(info->warning, sizeof(info->warning),
                 "`interfaces` lists %s, but provider %s has no such interface up on this node",
                 unused, info->provider);
}

static void search_warn(const struct search *search, struct net_info *info)
{
    search_warn_of_list(search, info);
    if (search->err.status)
        text_append(info->warning, sizeof(info->warning), "%s%s", *info->warning ? "; " : "",
                    search->err.text);
}

/* Leaves the text empty if the node has no RDMA card that it should use. */
static void search_explain_fallback(const struct search *search, char *text, size_t size)
{
    struct rdma_ports ports = hardware_rdma_ports();
    if (search->rdma_err.status) {
        text_append(text, size, "fell back from RDMA to tcp: %s", search->rdma_err.text);
        return;
    }
    if (search->rdma_excluded || !strcmp(search->interfaces, "lo") ||
        (!*ports.active && !*ports.idle))
        return;
    if (*ports.active)
        text_append(text, size,
                    "fell back from RDMA to tcp: libfabric does not offer %s; give it an IP "
                    "address, and see `fi_info`",
                    ports.active);
    else
        text_append(text, size, "fell back from RDMA to tcp: no port of %s is active", ports.idle);
    if (!search->rescanned)
        text_append(text, size, "; restart colld once it works");
}

static coll_status search_explain(const struct search *search, const char *provider,
                                  struct error *err)
{
    char shown[128];
    if (search->err.status != COLL_OK)
        return error_set(err, COLL_ERR_NETWORK, "%s", search->err.text);
    if (search->rdma_err.status != COLL_OK)
        return error_set(err, COLL_ERR_NETWORK, "%s", search->rdma_err.text);
    if (*search->seen)
        return error_set(
            err, COLL_ERR_NETWORK,
            "no interface that is up matches `interfaces` (\"%s\"): libfabric offers %s",
            text_escape(shown, sizeof(shown), search->interfaces), search->seen);
    return error_set(err, COLL_ERR_NETWORK,
                     "libfabric has no provider \"%s\" with messages and RMA here: see `fi_info`, "
                     "and check `provider` and FI_PROVIDER",
                     text_escape(shown, sizeof(shown), provider ? provider : "tcp"));
}

coll_status rails_open(struct rails *rails, const struct net_options *options,
                       const struct link_events *events, void *context, struct error *err)
{
    const char *provider = provider_name(options);
    struct search search = {.rails = rails,
                            .events = events,
                            .context = context,
                            .gpu_memory = options->gpu_memory,
                            .trusted =
                                options->trusted_interfaces ? options->trusted_interfaces : "",
                            .streams = options->tcp_streams,
                            .interfaces = options->interfaces ? options->interfaces : ""};
    *rails = (struct rails){0};
    coll_status status = interface_list_check(search.interfaces, err);
    if (status != COLL_OK || (status = libfabric_load(err)) != COLL_OK)
        return status;
    rails->info.fabric_major = FI_MAJOR(libfabric.version());
    rails->info.fabric_minor = FI_MINOR(libfabric.version());
    if (!search_providers(&search, provider))
        return search_explain(&search, provider, err);
    if (!strcmp(rails->info.provider, "tcp"))
        search_add_streams(&search);
    search_warn(&search, &rails->info);
    if (provider_is_rdma(rails->info.provider))
        fabric_append_lock_limit(rails->info.handicap, NET_HANDICAP_BYTES, ENOUGH_LOCKED_BYTES);
    else if (!provider)
        search_explain_fallback(&search, rails->info.handicap, NET_HANDICAP_BYTES);
    return COLL_OK;
}

void rails_close(struct rails *rails)
{
    while (rails->info.rail_count > 0) {
        struct rail *rail = &rails->of[--rails->info.rail_count];
        rail->port->functions->close(rail->port);
        libfabric.free_info(rail->offer);
    }
}

struct host rails_host(const struct rails *rails, const struct link_address *address)
{
    return host_from(rails->use_ip ? address->bytes : NULL, address->length);
}

void rails_show(const struct rails *rails, const struct link_address *address,
                char text[NET_NAME_BYTES])
{
    struct host host = rails_host(rails, address);
    host_show(&host, text);
    for (size_t i = 0; host.family == AF_UNSPEC && i < address->length; i++)
        text_append(text, NET_NAME_BYTES, "%02x", address->bytes[i]);
}
