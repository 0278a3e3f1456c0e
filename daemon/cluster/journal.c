#include "daemon/cluster/journal.h"

#include "daemon/core/log.h"
#include "daemon/core/service.h"
#include "daemon/core/state_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <systemd/sd-id128.h>

#define PREFIX "journal-"
#define MOST_FILES 64
#define MOST_ENTRIES (1U << 20)

/* A file is an array of these. It is never synced, so a record holds only until a reboot. */
struct journal_record {
    uint64_t communicator; /* 0 in a free slot */
    uint64_t node;
    sd_id128_t boot;
};

static struct {
    char name[64]; /* empty once the file has proved unusable */
    int folder, fd;
    sd_id128_t boot;
    /* An entry is the number of a slot, from 1. */
    uint32_t last_entry, free_entries[MOST_ENTRIES], free_count;
} journal;

static void journal_give_up(const char *why)
{
    log_line(LOG_WARNING,
             "cannot keep a journal: %s; after a restart of this daemon, its ranks will count as "
             "alive in a shrink",
             why);
    *journal.name = '\0';
    close_fd(&journal.fd);
}

/* A record that cannot be erased must not be read, so the whole file goes. */
static bool journal_write(const struct journal_record *record, uint32_t entry)
{
    errno = ENOSPC;
    if (pwrite(journal.fd, record, sizeof *record, (off_t)((entry - 1) * sizeof *record)) ==
        sizeof *record)
        return true;
    const char *why = strerror(errno);
    if (ftruncate(journal.fd, 0))
        unlinkat(journal.folder, journal.name, 0);
    journal_give_up(why);
    return false;
}

/* If a reader has the lock just now, or descriptors are short, the next use tries again. */
static bool journal_create(void)
{
    if (journal.fd >= 0 || !*journal.name)
        return journal.fd >= 0;
    struct error err = {0};
    errno = 0;
    if (journal.folder < 0)
        journal.folder = state_folder_open(STATE_UNTIL_REBOOT, true, &err);
    if (journal.folder >= 0)
        journal.fd = openat(journal.folder, journal.name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (journal.fd >= 0 && flock(journal.fd, LOCK_EX | LOCK_NB))
        close_fd(&journal.fd);
    else if (journal.fd < 0 && errno != EMFILE && errno != ENFILE)
        journal_give_up(err.status ? err.text : strerror(errno));
    return journal.fd >= 0;
}

/* Returns -1 unless its writer has ended. */
static int journal_open_ended(int folder, const char *name)
{
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB))
        close_fd(&fd);
    return fd;
}

static void journal_prune(int folder, const char *name, void *context)
{
    unsigned *newer = context;
    CLEANUP(close_fd) int fd = journal_open_ended(folder, name);
    if (fd >= 0 && ++*newer > MOST_FILES)
        unlinkat(folder, name, 0);
}

void journal_open(void)
{
    snprintf(journal.name, sizeof journal.name, PREFIX "%012lld-%016llx", (long long)time(NULL),
             (unsigned long long)service.id);
    journal.folder = journal.fd = -1;
    if (sd_id128_get_boot(&journal.boot) < 0)
        journal_give_up("the kernel shows no boot id");
    state_folder_visit(STATE_UNTIL_REBOOT, PREFIX, journal_prune, &(unsigned){0});
}

void journal_close(void)
{
    if (*journal.name && journal.fd >= 0 && journal.free_count == journal.last_entry)
        unlinkat(journal.folder, journal.name, 0);
}

uint32_t journal_add(uint64_t communicator, uint32_t node)
{
    if (!journal_create() || (!journal.free_count && journal.last_entry == MOST_ENTRIES))
        return 0;
    uint32_t entry =
        journal.free_count ? journal.free_entries[--journal.free_count] : ++journal.last_entry;
    return journal_write(&(struct journal_record){communicator, node, journal.boot}, entry) ? entry
                                                                                            : 0;
}

void journal_remove(uint32_t *entry)
{
    if (*entry && journal.fd >= 0 && journal_write(&(struct journal_record){0}, *entry))
        journal.free_entries[journal.free_count++] = *entry;
    *entry = 0;
}

struct search {
    struct journal_record wanted;
    bool found;
};

static void journal_search(int folder, const char *name, void *context)
{
    struct search *search = context;
    struct journal_record records[128];
    CLEANUP(close_fd) int fd = journal_open_ended(folder, name);
    for (ssize_t got; fd >= 0 && !search->found && (got = read(fd, records, sizeof records)) > 0;)
        for (size_t i = 0; i < (size_t)got / sizeof *records; i++)
            search->found |= records[i].communicator == search->wanted.communicator &&
                             records[i].node == search->wanted.node &&
                             sd_id128_equal(records[i].boot, search->wanted.boot);
}

bool journal_vouches(uint64_t communicator, uint32_t node)
{
    struct search search = {{communicator, node, journal.boot}, false};
    if (communicator)
        state_folder_visit(STATE_UNTIL_REBOOT, PREFIX, journal_search, &search);
    return search.found;
}
