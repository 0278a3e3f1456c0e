/* The device is make-believe, and lies on the last NUMA node that this process may use. */
#include "base/kernel_file.h"
#include "base/numa.h"
#include "base/util.h"
#include "tests/support/unit.h"

#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static char sysfs_says[32];
static int last_node;

char *__wrap_kernel_file_read(char text[KERNEL_FILE_BYTES], const char *path_format, ...);

char *__wrap_kernel_file_read(char text[KERNEL_FILE_BYTES], UNUSED const char *path_format, ...)
{
    snprintf(text, KERNEL_FILE_BYTES, "%s", sysfs_says);
    return text;
}

/* Asks about a page through another mapping than the one that was placed. */
static int placed_page(unsigned long question)
{
    size_t bytes = (size_t)getpagesize();
    CLEANUP(close_fd) int fd = memfd_create("test", 0);
    assert_return_code(ftruncate(fd, (off_t)bytes), 0);
    char *placed = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char *other = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    numa_place_near("0000:3b:00.0", placed, bytes);
    *other = 1;
    int answer = -1;
    assert_return_code(
        syscall(SYS_get_mempolicy, &answer, NULL, 0UL, other, MPOL_F_ADDR | question), 0);
    munmap(placed, bytes);
    munmap(other, bytes);
    return answer;
}

static void pages_come_from_the_devices_node(void **state UNUSED)
{
    snprintf(sysfs_says, sizeof sysfs_says, "%d\n", last_node);
    assert_int_equal(placed_page(0), MPOL_PREFERRED);
    assert_int_equal(placed_page(MPOL_F_NODE), last_node);
}

static void an_unknown_node_changes_nothing(void **state UNUSED)
{
    static const char *const texts[] = {"", "-1\n", "1023\n", "99999\n"};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
        snprintf(sysfs_says, sizeof sysfs_says, "%s", texts[i]);
        assert_int_equal(placed_page(0), MPOL_DEFAULT);
    }
}

static void the_users_policy_stands(void **state UNUSED)
{
    snprintf(sysfs_says, sizeof sysfs_says, "%d\n", last_node);
    assert_return_code(syscall(SYS_set_mempolicy, (long)MPOL_LOCAL, NULL, 0UL), 0);
    assert_int_equal(placed_page(0), MPOL_DEFAULT);
}

int main(void)
{
    unsigned long allowed = 0;
    if (syscall(SYS_set_mempolicy, (long)MPOL_DEFAULT, NULL, 0UL) ||
        syscall(SYS_get_mempolicy, NULL, &allowed, 64UL, NULL, (long)MPOL_F_MEMS_ALLOWED)) {
        puts("skipped: this process cannot set NUMA policies");
        return 77;
    }
    last_node = 63 - __builtin_clzl(allowed);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_come_from_the_devices_node),
        cmocka_unit_test(an_unknown_node_changes_nothing),
        cmocka_unit_test(the_users_policy_stands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
