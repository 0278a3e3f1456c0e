#include "daemon/cluster/journal.h"

#include "daemon/core/log.h"
#include "daemon/core/service.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <systemd/sd-id128.h>

#define MOST_INHERITED 65536
#define MOST_ENTRIES (1U << 20)

/* The file is an array of these. It is never synced, so a record holds only until a reboot. */
struct journal_record {
    uint64_t communicator; /* 0 in a free slot */
    uint64_t node;
    sd_id128_t boot;
};

static struct {
    char path[PATH_MAX]; /* empty once the file has proved unusable */
    int fd;
    sd_id128_t boot;
    struct journal_record inherited[MOST_INHERITED]; /* they keep the file's first slots */
    uint32_t inherited_count;
    /* An entry is the number of a slot after those, from 1. */
    uint32_t last_entry, free_entries[MOST_ENTRIES], free_count;
} journal;

static void journal_give_up(const char *why)
{
    log_line(LOG_WARNING,
             "cannot keep %s: %s; after a restart of this daemon, its ranks will count as alive in "
             "a shrink",
             journal.path, why);
    *journal.path = '\0';
    close_fd(&journal.fd);
}

/* A record that cannot be erased must not be read, so the whole file goes. */
static bool journal_write(const struct journal_record *records, uint32_t count, uint32_t slot)
{
    size_t bytes = count * sizeof *records;
    errno = ENOSPC;
    if (pwrite(journal.fd, records, bytes, (off_t)(slot * sizeof *records)) == (ssize_t)bytes)
        return true;
    const char *why = strerror(errno);
    if (ftruncate(journal.fd, 0))
        unlink(journal.path);
    journal_give_up(why);
    return false;
}

/* If there are too many, the older half makes room. */
static void journal_inherit(const struct journal_record *record)
{
    if (journal.inherited_count == MOST_INHERITED) {
        journal.inherited_count /= 2;
        memcpy(journal.inherited, journal.inherited + journal.inherited_count,
               journal.inherited_count * sizeof *record);
    }
    journal.inherited[journal.inherited_count++] = *record;
}

static void journal_read(void)
{
    struct journal_record records[128];
    for (ssize_t got; (got = read(journal.fd, records, sizeof records)) > 0;)
        for (size_t i = 0; i < (size_t)got / sizeof *records; i++)
            if (records[i].communicator && sd_id128_equal(records[i].boot, journal.boot))
                journal_inherit(&records[i]);
    if (ftruncate(journal.fd, 0))
        journal_give_up(strerror(errno));
    else
        journal_write(journal.inherited, journal.inherited_count, 0);
}

/* While an earlier daemon still has the lock, each use tries again. */
static bool journal_lock(int flags)
{
    if (journal.fd >= 0 || !*journal.path)
        return journal.fd >= 0;
    struct stat file;
    journal.fd = open(journal.path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | flags, 0600);
    if (journal.fd < 0) {
        if (flags & O_CREAT && errno != EMFILE && errno != ENFILE)
            journal_give_up(strerror(errno));
    } else if (flock(journal.fd, LOCK_EX | LOCK_NB) || fstat(journal.fd, &file) || !file.st_nlink) {
        close_fd(&journal.fd);
    } else if (!S_ISREG(file.st_mode) || file.st_uid != geteuid() || file.st_nlink != 1 ||
               file.st_mode & (S_IWGRP | S_IWOTH)) {
        journal_give_up("it is not a file of this user alone");
    } else {
        journal_read();
    }
    return journal.fd >= 0;
}

void journal_open(void)
{
    /* The folder of a socket that systemd made is not the daemon's to write in. */
    const char *folder = service.clients.owns_path ? NULL : getenv("RUNTIME_DIRECTORY");
    snprintf(journal.path, sizeof journal.path, folder ? "%s/journal" : "%s.journal",
             folder ? folder : service.clients.name);
    journal.fd = -1;
    if (sd_id128_get_boot(&journal.boot) < 0)
        journal_give_up("the kernel shows no boot id");
    journal_lock(0);
}

void journal_close(void)
{
    if (!*journal.path || journal.fd < 0)
        return;
    if (!journal.inherited_count && journal.free_count == journal.last_entry)
        unlink(journal.path);
    close_fd(&journal.fd);
}

uint32_t journal_add(uint64_t communicator, uint32_t node)
{
    if (!journal_lock(O_CREAT) || (!journal.free_count && journal.last_entry == MOST_ENTRIES))
        return 0;
    uint32_t entry =
        journal.free_count ? journal.free_entries[--journal.free_count] : ++journal.last_entry;
    struct journal_record record = {communicator, node, journal.boot};
    return journal_write(&record, 1, journal.inherited_count + entry - 1) ? entry : 0;
}

void journal_remove(uint32_t *entry)
{
    if (*entry && journal.fd >= 0 &&
        journal_write(&(struct journal_record){0}, 1, journal.inherited_count + *entry - 1))
        journal.free_entries[journal.free_count++] = *entry;
    *entry = 0;
}

bool journal_vouches(uint64_t communicator, uint32_t node)
{
    journal_lock(0);
    for (uint32_t i = 0; i < journal.inherited_count; i++)
        if (journal.inherited[i].communicator == communicator && journal.inherited[i].node == node)
            return true;
    return false;
}
