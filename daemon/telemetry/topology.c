#include "daemon/telemetry/topology.h"

#include "daemon/cluster/network.h"
#include "daemon/cluster/nic.h"
#include "daemon/core/json.h"
#include "daemon/session/pending_rpc.h"
#include "daemon/telemetry/peers.h"
#include "gpu/program.h"

#include <hwloc.h>

#define TOPOLOGY_FORMAT 1
#define MOST_NICS 64

/* "0-15,32-47" */
static json_t *describe_cpus(hwloc_const_cpuset_t set)
{
    CLEANUP(free_pointer) char *text = NULL;
    return json_text(hwloc_bitmap_list_asprintf(&text, set) < 0 ? NULL : text);
}

static int cores_within(hwloc_topology_t topology, hwloc_obj_t object)
{
    return hwloc_get_nbobjs_inside_cpuset_by_type(topology, object->cpuset, HWLOC_OBJ_CORE);
}

static json_t *describe_packages(hwloc_topology_t topology)
{
    json_t *all = json_array();
    for (hwloc_obj_t at = NULL; (at = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PACKAGE, at));)
        json_array_append_new(
            all, json_pack("{s:i, s:o, s:i, s:o}", "index", (int)at->logical_index, "model",
                           json_text(hwloc_obj_get_info_by_name(at, "CPUModel")), "cores",
                           cores_within(topology, at), "cpus", describe_cpus(at->cpuset)));
    return all;
}

static json_t *describe_numa_nodes(hwloc_topology_t topology)
{
    json_t *all = json_array();
    for (hwloc_obj_t at = NULL;
         (at = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, at));) {
        hwloc_obj_t package = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, at);
        json_array_append_new(
            all, json_pack("{s:i, s:o?, s:i, s:o, s:I}", "index", (int)at->os_index, "package",
                           package ? json_integer(package->logical_index) : NULL, "cores",
                           cores_within(topology, at), "cpus", describe_cpus(at->cpuset),
                           "memory_bytes", json_count(at->attr->numanode.local_memory)));
    }
    return all;
}

/* NULL unless the device is near exactly one. */
static json_t *numa_node_of(hwloc_topology_t topology, hwloc_obj_t device)
{
    hwloc_const_nodeset_t near = device ? hwloc_get_non_io_ancestor_obj(topology, device)->nodeset
                                        : hwloc_topology_get_topology_nodeset(topology);
    return hwloc_bitmap_weight(near) == 1 ? json_integer(hwloc_bitmap_first(near)) : NULL;
}

static json_t *describe_gpu(hwloc_topology_t topology, const struct gpu_driver *driver, int index,
                            const struct gpu_info *info)
{
    struct error err;
    char uuid[GPU_UUID_TEXT_SIZE];
    hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, info->pci_address);
    return json_pack("{s:s, s:i, s:s, s:o, s:o, s:I, s:o, s:o?, s:b, s:o}", "vendor", driver->name,
                     "index", index, "uuid", gpu_uuid_format(uuid, info->uuid), "name",
                     json_text(info->name), "architecture", json_text(info->architecture),
                     "memory_bytes", json_count(info->memory_bytes), "pci",
                     json_text(info->pci_address), "numa_node", numa_node_of(topology, device),
                     "concurrent", info->concurrent, "error",
                     json_text(gpu_program_check(info, &err) ? err.text : NULL));
}

/* Appends the vendor's GPUs, and returns what there is to say of its driver. */
static json_t *describe_driver(hwloc_topology_t topology, enum gpu_vendor vendor, json_t *gpus)
{
    static const char *const names[GPU_VENDOR_COUNT] = {[GPU_CUDA] = "cuda", [GPU_HIP] = "hip"};
    struct error err = {0};
    const struct gpu_driver *driver = gpu_driver_load(vendor, &err);
    int count = 0, error = driver ? driver->device_count(&count) : 0;
    for (int index = 0; index < count; index++) {
        struct gpu_info info;
        int failure = driver->device_describe(index, &info);
        if (failure)
            error = failure;
        else
            json_array_append_new(gpus, describe_gpu(topology, driver, index, &info));
    }
    if (error)
        gpu_error(&err, driver, error, "list the GPUs");
    return json_pack("{s:s, s:o?, s:o}", "vendor", names[vendor], "version",
                     driver ? json_integer(driver->version) : NULL, "error",
                     json_text(driver && !error ? NULL : err.text));
}

static json_t *describe_nic(hwloc_topology_t topology, const char *name, hwloc_obj_t device,
                            const struct nic *interface)
{
    hwloc_obj_t pci_device = device;
    while (pci_device && pci_device->type != HWLOC_OBJ_PCI_DEVICE)
        pci_device = pci_device->parent;
    char pci[24] = "", address[HOST_PORT_TEXT_SIZE] = "";
    if (pci_device)
        text_append(pci, sizeof pci, "%04x:%02x:%02x.%x", pci_device->attr->pcidev.domain,
                    pci_device->attr->pcidev.bus, pci_device->attr->pcidev.dev,
                    pci_device->attr->pcidev.func);
    struct host_port host_port;
    if (interface) {
        host_port_from_address(&host_port, (const struct sockaddr *)&interface->address);
        text_append(address, sizeof address, "%s/%u", host_port.host, interface->prefix);
    }
    return json_pack(
        "{s:o, s:s, s:s?, s:o?, s:s?, s:o?}", "name", json_text(name), "kind",
        interface ? "ip" : "rdma", "address", interface ? address : NULL, "megabits_per_s",
        interface && interface->megabits ? json_integer(json_count(interface->megabits)) : NULL,
        "pci", pci_device ? pci : NULL, "numa_node",
        device ? numa_node_of(topology, device) : NULL);
}

static json_t *describe_nics(hwloc_topology_t topology)
{
    struct nic interfaces[MOST_NICS];
    size_t count = nics_list(interfaces, ARRAY_SIZE(interfaces));
    json_t *all = json_array();
    for (const struct nic *interface = interfaces; count--; interface++) {
        hwloc_obj_t device = hwloc_get_next_osdev(topology, NULL);
        while (device && (!device->name || strcmp(device->name, interface->name) != 0))
            device = hwloc_get_next_osdev(topology, device);
        json_array_append_new(all, describe_nic(topology, interface->name, device, interface));
    }
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));)
        if (device->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS)
            json_array_append_new(all, describe_nic(topology, device->name, device, NULL));
    return all;
}

static json_t *describe_all(hwloc_topology_t topology)
{
    json_t *gpus = json_array(), *drivers = json_array();
    for (int vendor = 0; vendor < GPU_VENDOR_COUNT; vendor++)
        json_array_append_new(drivers, describe_driver(topology, (enum gpu_vendor)vendor, gpus));
    return json_pack("{s:i, s:o, s:o, s:o, s:o, s:o}", "format", TOPOLOGY_FORMAT, "packages",
                     describe_packages(topology), "numa_nodes", describe_numa_nodes(topology),
                     "gpus", gpus, "drivers", drivers, "nics", describe_nics(topology));
}

/* Slow: reads sysfs and initializes the GPU drivers. NULL if memory runs out. */
static json_t *topology_describe(void)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology))
        return NULL;
    /* The whole machine, whatever this process may use of it, and without moving this thread. */
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                           HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    json_t *description = hwloc_topology_load(topology) ? NULL : describe_all(topology);
    hwloc_topology_destroy(topology);
    return description;
}

struct topology_rpc {
    struct pending_rpc base;
    json_t *topology;
};

static void topology_run(struct work_item *work_item)
{
    CONTAINER_OF(work_item, struct topology_rpc, base.work_item)->topology = topology_describe();
}

static void topology_done(struct work_item *work_item)
{
    struct topology_rpc *rpc = CONTAINER_OF(work_item, struct topology_rpc, base.work_item);
    json_object_set_new(rpc->topology, "node", json_string(service.node));
    json_object_set_new(rpc->topology, "provider", json_pack("s?", peers_provider()));
    json_object_set_new(rpc->topology, "network", peers_describe_network());
    json_object_set_new(rpc->topology, "network_error", json_text(network_error()));
    json_object_set_new(rpc->topology, "peers", peers_describe(rpc->base.session));
    session_reply_json(rpc->base.session, rpc->base.rpc_id, rpc->topology);
    pending_rpc_free(&rpc->base);
}

void topology_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    struct topology_rpc *rpc = pending_rpc_new(session, rpc_id, sizeof *rpc);
    if (rpc)
        work_item_start(&rpc->base.work_item, topology_run, topology_done);
}
