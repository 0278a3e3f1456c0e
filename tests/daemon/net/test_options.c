/* Choosing a provider, interfaces and the rails near a GPU, and naming GPU memory. */
#include "tests/daemon/net/harness.h"

#include "tests/daemon/net/strict.h"

#include <hwloc.h>
#include <string.h>

static void expect_refused(struct net_options options, coll_status status, const char *why)
{
    struct net *net = NULL;
    struct error err;
    assert_int_equal(net_create(&options, &net, &err), status);
    if (!strstr(err.text, why))
        fail_msg("\"%s\" does not say \"%s\"", err.text, why);
}

static void bad_options_are_explained(UNUSED void **state)
{
    expect_refused((struct net_options){.provider = "no\nsuch"}, COLL_ERR_NETWORK,
                   "no provider \"no\\x0asuch\"");
    expect_refused((struct net_options){.interfaces = "lo,0.0.0.0"}, COLL_ERR_INVALID, "wildcard");
    if (provider_is("shm"))
        return;
    expect_refused((struct net_options){.interfaces = "no-such"}, COLL_ERR_NETWORK,
                   "matches `interfaces` (\"no-such\"): libfabric offers ");
    expect_refused((struct net_options){.interfaces = "127.0.0.*,^lo"}, COLL_ERR_NETWORK,
                   "no interface");
}

static void loopback_has_many_names(UNUSED void **state)
{
    static const char *const names[] = {"lo",          "l[o]",         "127.0.0.*",
                                        "no-such, lo", "127.0.0.1,lo", "127.0.0.0/8"};
    if (provider_is("shm"))
        skip(); /* it has no interfaces */
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        node_open(0, names[i]);
        assert_int_equal(net_info(nets[0])->rail_count, 1);
        assert_string_equal(net_info(nets[0])->rails[0].address, "127.0.0.1");
    }
}

/* Two packages. Buses that end in 0 hold GPUs, the others rails. */
static const char machine[] =
    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n"
#define SETS(cpus)                                                                                 \
    " cpuset=\"" cpus "\" complete_cpuset=\"" cpus "\" nodeset=\"0x1\" complete_nodeset=\"0x1\""
#define PACKAGE(index, cpus)                                                                       \
    "<object type=\"Package\"" SETS(cpus) ">\n<object type=\"PU\" os_index=\"" index               \
                                          "\"" SETS(cpus) "/>\n"
#define SWITCH                                                                                     \
    "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" bridge_pci=\"0000:[00-ff]\">\n"
#define DEVICE(bus) "<object type=\"PCIDev\" pci_busid=\"0000:" bus ":00.0\"/>\n"
#define END "</object>\n"
    // clang-format off
    "<object type=\"Machine\"" SETS("0x3") " allowed_cpuset=\"0x3\" allowed_nodeset=\"0x1\">\n"
        "<object type=\"NUMANode\" os_index=\"0\"" SETS("0x3") "/>\n"
        PACKAGE("0", "0x1")
            SWITCH DEVICE("10") DEVICE("11") DEVICE("12") END
            SWITCH DEVICE("20") END
            SWITCH DEVICE("31") END
        END
        PACKAGE("1", "0x2") SWITCH DEVICE("80") DEVICE("81") END END
        SWITCH DEVICE("f0") END
    END "</topology>\n";
// clang-format on

static void nearest_rails_share_the_innermost_branch(UNUSED void **state)
{
    const struct net_info info = {.rail_count = 5,
                                  .rails = {{.pci_address = "0000:11:00.0"},
                                            {.pci_address = "0000:12:00.0"},
                                            {.pci_address = "0000:31:00.0"},
                                            {.pci_address = "0000:81:00.0"},
                                            {.pci_address = ""}}};
    hwloc_topology_t topology = NULL;
    assert_int_equal(hwloc_topology_init(&topology), 0);
    assert_int_equal(hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL), 0);
    assert_int_equal(hwloc_topology_set_xmlbuffer(topology, machine, sizeof(machine)), 0);
    assert_int_equal(hwloc_topology_load(topology), 0);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "0000:10:00.0"), 0x3);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "0000:20:00.0"), 0x7);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "0000:80:00.0"), 0x8);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "0000:f0:00.0"), 0x1f);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "0000:99:00.0"), 0x1f);
    assert_int_equal(locality_nearest(topology, &info, 0x1f, "nonsense"), 0x1f);
    assert_int_equal(locality_nearest(NULL, &info, 0x1f, "0000:10:00.0"), 0x1f);
    assert_int_equal(locality_nearest(topology, &info, 0x1c, "0000:10:00.0"), 0x4);
    struct net_info full = {.rail_count = NET_MAX_RAILS};
    full.rails[NET_MAX_RAILS - 1] = info.rails[3];
    assert_int_equal(locality_nearest(topology, &full, UINT32_MAX, "0000:80:00.0"),
                     1U << (NET_MAX_RAILS - 1));
    locality_free(topology);
}

static _Atomic unsigned flushes;

static bool count_flush(UNUSED void *context)
{
    flushes++;
    return true;
}

static struct net_buffer on_gpu(void *data, size_t bytes)
{
    return (struct net_buffer){(void *)((uintptr_t)data | STRICT_GPU_BIT),
                               bytes,
                               NET_MEMORY_CUDA,
                               STRICT_GPU_DEVICE,
                               count_flush,
                               NULL};
}

static struct parcel *post_on_gpu(struct end *end, size_t bytes, bool is_send)
{
    struct parcel *parcel = parcel_new(end, 1 - end->self, 1, bytes, is_send);
    struct net_buffer buffer = on_gpu(parcel->transfer.data, bytes);
    parcel->transfer.chunk.eager = false;
    parcel->transfer.data = buffer.data;
    parcel->transfer.pool = pool_of(end->self, buffer);
    return parcel_post(parcel);
}

static void gpu_memory_is_refused_without_the_capability(UNUSED void **state)
{
    static uint8_t data[4 * KIB];
    struct net_buffer buffer = on_gpu(data, sizeof(data));
    struct error err;
    assert_false(net_info(nets[0])->gpu_memory);
    assert_int_equal(net_pool_create(nets[0], &buffer, &(struct net_pool *){0}, &err),
                     COLL_ERR_NETWORK);
    assert_non_null(strstr(err.text, "cannot register 4096 bytes with "));
    assert_int_equal(net_pooled_bytes(NET_MEMORY_CUDA), 0);
}

static void gpu_memory_goes_to_the_provider_untouched(UNUSED void **state)
{
    static const size_t sizes[] = {1, LARGE, 3 * MIB + 5};
    for (uint32_t node = 0; node < 2; node++)
        node_open_with(node, &(struct net_options){.interfaces = "lo",
                                                   .trusted_interfaces = "*",
                                                   .gpu_memory = true});
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    if (!strict_is_installed())
        skip(); /* only the strict provider knows such addresses */
    assert_true(net_info(nets[0])->gpu_memory);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        post_on_gpu(zero, sizes[i], true);
        expect_delivered(post_on_gpu(one, sizes[i], false));
        assert_int_equal(flushes, i + 1);
    }
    post_on_gpu(zero, LARGE, true);
    expect_delivered(receive_from(one, 0, 1, LARGE));
    send_to(zero, 1, 1, LARGE);
    expect_delivered(post_on_gpu(one, LARGE, false));
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        bare_test(bad_options_are_explained),
        bare_test(loopback_has_many_names),
        cmocka_unit_test(nearest_rails_share_the_innermost_branch),
        net_test(gpu_memory_is_refused_without_the_capability),
        bare_test(gpu_memory_goes_to_the_provider_untouched),
    };
    return harness_run(tests, argv);
}
