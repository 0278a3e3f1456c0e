#include "base/numa.h"

#include "base/kernel_file.h"
#include "base/util.h"

#include <ctype.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#define MOST_NODES 1024
#define WORD_BITS (8 * sizeof(long))

void numa_place_near(const char *pci_address, void *base, size_t bytes)
{
    char text[KERNEL_FILE_BYTES];
    kernel_file_read(text, "/sys/bus/pci/devices/%s/numa_node", pci_address);
    unsigned long node = strtoul(text, NULL, 10), nodes[MOST_NODES / WORD_BITS] = {0};
    int policy = MPOL_DEFAULT;
    if (!isdigit((unsigned char)*text) || node >= MOST_NODES ||
        syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) || policy != MPOL_DEFAULT)
        return;
    nodes[node / WORD_BITS] = 1UL << node % WORD_BITS;
    /* The kernel takes one bit fewer than it is told. */
    syscall(SYS_mbind, base, bytes, (long)MPOL_PREFERRED, nodes, MOST_NODES + 1UL, 0UL);
}
