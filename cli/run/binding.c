#include "cli/run/binding.h"

#include "base/program.h"
#include <errno.h>
#include <hwloc.h>
#include <string.h>

struct binding {
    hwloc_topology_t topology;
    unsigned ranks;
    hwloc_cpuset_t sets[];
};

void binding_free(struct binding *binding)
{
    if (!binding)
        return;
    for (unsigned rank = 0; rank < binding->ranks; rank++)
        hwloc_bitmap_free(binding->sets[rank]);
    if (binding->topology)
        hwloc_topology_destroy(binding->topology);
    free(binding);
}

/* Follows the machine's tree, so that a share keeps to its own cores, caches and NUMA node. */
static bool binding_distribute(struct binding *binding)
{
    unsigned long allowed_only =
        HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM | HWLOC_TOPOLOGY_FLAG_RESTRICT_TO_CPUBINDING;
    if (hwloc_topology_init(&binding->topology) < 0 ||
        hwloc_topology_set_flags(binding->topology, allowed_only) < 0 ||
        hwloc_topology_load(binding->topology) < 0)
        return false;
    hwloc_obj_t root = hwloc_get_root_obj(binding->topology);
    return hwloc_distrib(binding->topology, &root, 1, binding->sets, binding->ranks, INT_MAX, 0) ==
           0;
}

bool binding_new(enum binding_policy policy, unsigned ranks, struct binding **binding)
{
    *binding = NULL;
    if (policy == BINDING_NONE || (policy == BINDING_SHARE && ranks == 1))
        return true;
    struct binding *made = calloc(1, sizeof *made + ranks * sizeof(hwloc_cpuset_t));
    if (!made)
        return program_fail("out of memory");
    made->ranks = ranks;
    if (!binding_distribute(made)) {
        program_complain("cannot read the CPU topology: %s; try --bind none", strerror(errno));
        binding_free(made);
        return false;
    }
    int cpus = hwloc_get_nbobjs_by_type(made->topology, HWLOC_OBJ_PU);
    if (policy == BINDING_SHARE && (int)ranks > cpus) {
        binding_free(made);
        return true;
    }
    for (unsigned rank = 0; policy == BINDING_CORE && rank < ranks; rank++)
        hwloc_bitmap_singlify(made->sets[rank]);
    *binding = made;
    return true;
}

void binding_apply(const struct binding *binding, unsigned rank)
{
    if (binding && hwloc_set_cpubind(binding->topology, binding->sets[rank], 0) < 0)
        program_complain("cannot bind rank %u to its CPUs: %s", rank, strerror(errno));
}
