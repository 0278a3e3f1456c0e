#include "cli/ctl/commands/topology_dot.h"

#include "base/text.h"

#include <string.h>

static void print_quoted(const char *text)
{
    char safe[1024];
    for (const char *at = text_escape(safe, sizeof safe, text); *at; at++) {
        if (*at == '&') /* Graphviz expands entities even here. */
            fputs("&amp;", stdout);
        else
            printf("%s%c", strchr("\"\\", *at) ? "\\" : "", *at);
    }
}

static void draw_box(const char *kind, size_t index, const char *shape, const char *title,
                     const char *detail)
{
    printf("    %s%zu [shape=%s, label=\"", kind, index, shape);
    print_quoted(title);
    fputs("\\n", stdout);
    print_quoted(detail);
    puts("\"];");
}

static void draw_devices(const json_t *devices, const char *kind, const char *shape,
                         const char *detail)
{
    size_t i;
    const json_t *device;
    json_array_foreach(devices, i, device) {
        draw_box(kind, i, shape, text_at(device, "name"), text_at(device, detail));
        if (is_set_at(device, "numa_node"))
            printf("    numa%lld -- %s%zu;\n", count_at(device, "numa_node"), kind, i);
        else
            printf("    daemon0 -- %s%zu [style=dotted];\n", kind, i);
    }
}

static void draw_numa_node(const json_t *node)
{
    char title[32], detail[96];
    long long index = count_at(node, "index");
    snprintf(title, sizeof title, "NUMA %lld", index);
    snprintf(detail, sizeof detail, "%lld cores, %s", count_at(node, "cores"),
             format_bytes(count_at(node, "memory_bytes")).text);
    draw_box("numa", (size_t)index, "box", title, detail);
    printf("    daemon0 -- numa%lld;\n", index);
}

void topology_draw(const json_t *topology)
{
    size_t i;
    const json_t *item;
    puts("graph colld {\n  subgraph cluster_node {");
    draw_box("daemon", 0, "ellipse", text_at(topology, "node"),
             is_set_at(topology, "provider") ? text_at(topology, "provider") : "colld");
    json_array_foreach(json_object_get(topology, "numa_nodes"), i, item)
        draw_numa_node(item);
    draw_devices(json_object_get(topology, "gpus"), "gpu", "box3d", "pci");
    draw_devices(json_object_get(topology, "nics"), "nic", "component", "address");
    puts("  }");
    json_array_foreach(json_object_get(topology, "peers"), i, item) {
        draw_box("peer", i, "ellipse", text_at(item, "node"), text_at(item, "address"));
        printf("    peer%zu -- daemon0 [style=dashed];\n", i);
    }
    puts("}");
}
