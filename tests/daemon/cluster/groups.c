/* Slurm's daemons insist on setting their groups, which nothing in a user namespace can do. */
#include <grp.h>

__attribute__((visibility("default"))) int setgroups(size_t count, const gid_t *groups)
{
    (void)count;
    (void)groups;
    return 0;
}

__attribute__((visibility("default"))) int initgroups(const char *user, gid_t group)
{
    (void)user;
    (void)group;
    return 0;
}
