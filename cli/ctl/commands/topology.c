/* `colld-ctl topology`: prints this node's processors, GPUs, NICs and peers. */
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/commands/status.h"
#include "cli/ctl/commands/topology_dot.h"
#include "cli/ctl/common/text_table.h"

enum { OPTION_DOT };

static void show_processors(const json_t *topology)
{
    struct text_table packages = {.headings = {">INDEX", ">CORES", "CPUS", "MODEL"}};
    struct text_table nodes = {.headings = {">INDEX", ">PACKAGE", ">CORES", "CPUS", ">MEMORY"}};
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(topology, "packages"), i, item) {
        text_table_add(&packages, "%lld", count_at(item, "index"));
        text_table_add(&packages, "%lld", count_at(item, "cores"));
        text_table_add(&packages, "%s", text_at(item, "cpus"));
        text_table_add(&packages, "%s", text_at(item, "model"));
    }
    json_array_foreach(json_object_get(topology, "numa_nodes"), i, item) {
        text_table_add(&nodes, "%lld", count_at(item, "index"));
        text_table_add(&nodes, "%s", format_count_at(item, "package").text);
        text_table_add(&nodes, "%lld", count_at(item, "cores"));
        text_table_add(&nodes, "%s", text_at(item, "cpus"));
        text_table_add(&nodes, "%s", format_bytes(count_at(item, "memory_bytes")).text);
    }
    output_heading("Packages");
    text_table_finish(&packages);
    output_heading("NUMA nodes");
    text_table_finish(&nodes);
}

static void show_errors(const json_t *items, const char *label, enum style style)
{
    size_t i;
    const json_t *item;
    json_array_foreach(items, i, item) {
        if (!is_set_at(item, "error"))
            continue;
        output_text(style, "  %s: %s", text_at(item, label), text_at(item, "error"));
        putchar('\n');
    }
}

static void show_gpus(const json_t *topology)
{
    struct text_table table = {
        .headings = {"DEVICE", "NAME", "ARCH", ">MEMORY", "PCI", ">NUMA", "UUID"}};
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(topology, "gpus"), i, item) {
        text_table_add(&table, "%s:%lld", text_at(item, "vendor"), count_at(item, "index"));
        text_table_add(&table, "%s", text_at(item, "name"));
        text_table_add(&table, "%s", text_at(item, "architecture"));
        text_table_add(&table, "%s", format_bytes(count_at(item, "memory_bytes")).text);
        text_table_add(&table, "%s", text_at(item, "pci"));
        text_table_add(&table, "%s", format_count_at(item, "numa_node").text);
        text_table_add(&table, "%s", text_at(item, "uuid"));
    }
    output_heading(table.count ? "GPUs" : "No GPUs");
    text_table_finish(&table);
    show_errors(json_object_get(topology, "gpus"), "uuid", STYLE_WARNING);
    show_errors(json_object_get(topology, "drivers"), "vendor", STYLE_DIM);
}

static void show_nics(const json_t *nics)
{
    struct text_table table = {.headings = {"NAME", "KIND", "ADDRESS", ">MBIT/S", "PCI", ">NUMA"}};
    size_t i;
    const json_t *nic;
    json_array_foreach(nics, i, nic) {
        text_table_add(&table, "%s", text_at(nic, "name"));
        text_table_add(&table, "%s", text_at(nic, "kind"));
        text_table_add(&table, "%s", text_at(nic, "address"));
        text_table_add(&table, "%s", format_count_at(nic, "megabits_per_s").text);
        text_table_add(&table, "%s", text_at(nic, "pci"));
        text_table_add(&table, "%s", format_count_at(nic, "numa_node").text);
    }
    output_heading(table.count ? "NICs" : "No NICs");
    text_table_finish(&table);
}

static void show_network(const json_t *network)
{
    struct text_table table = {.headings = {"NAME", "ADDRESS", "DATA"}};
    size_t i;
    const json_t *interface;
    json_array_foreach(json_object_get(network, "interfaces"), i, interface) {
        text_table_add(&table, "%s", text_at(interface, "name"));
        text_table_add(&table, "%s", text_at(interface, "address"));
        text_table_add(&table, "%s", is_set_at(interface, "sealed") ? "sealed" : "trusted");
    }
    if (!table.count)
        return;
    output_heading("Open for data");
    text_table_finish(&table);
    output_text(STYLE_PLAIN, "  GPU data is %s%s%s", text_at(network, "gpu_transfers"),
                is_set_at(network, "gpu_obstacle") ? ": " : "",
                is_set_at(network, "gpu_obstacle") ? text_at(network, "gpu_obstacle") : "");
    putchar('\n');
}

static void show(const json_t *topology)
{
    const json_t *network = json_object_get(topology, "network");
    output_text(STYLE_BOLD, "Node %s", text_at(topology, "node"));
    if (is_set_at(topology, "provider"))
        output_text(STYLE_PLAIN, ": provider %s of libfabric %s, %s endpoints%s",
                    text_at(topology, "provider"), text_at(network, "libfabric"),
                    text_at(network, "endpoints"),
                    is_set_at(network, "gpu_memory") ? ", reaches GPU memory" : "");
    else if (is_set_at(topology, "network_error"))
        output_text(STYLE_WARNING, ": %s", text_at(topology, "network_error"));
    else
        printf(": no job has needed the network yet");
    putchar('\n');
    size_t i;
    const json_t *warning;
    json_array_foreach(json_object_get(network, "warnings"), i, warning) {
        output_text(STYLE_WARNING, "  %s",
                    json_is_string(warning) ? json_string_value(warning) : "");
        putchar('\n');
    }
    show_processors(topology);
    show_gpus(topology);
    show_nics(json_object_get(topology, "nics"));
    show_network(network);
    status_show_peers(json_object_get(topology, "peers"));
}

static int run(const struct invocation *invocation)
{
    bool dot = invocation->options[OPTION_DOT];
    if (!dot || !invocation->json)
        return command_show(invocation, "topology", dot ? topology_draw : show);
    program_complain("give either --dot or --json");
    return EXIT_USAGE;
}

const struct command topology_command = {
    .name = "topology",
    .synopsis = "[--json | --dot]",
    .summary = "Show this node's processors, GPUs, NICs and peers",
    .help = "  --dot  print a graph for Graphviz\n"
            "\n"
            "Where a vendor has no GPUs here, it says why. No GPU context is opened.\n"
            "\n"
            "Examples:\n"
            "  colld-ctl topology\n"
            "  colld-ctl topology --dot | dot -Tsvg >node.svg\n",
    .options = {[OPTION_DOT] = {"dot", false}},
    .run = run,
};
