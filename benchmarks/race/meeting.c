#include "benchmarks/race/meeting.h"

#include "benchmarks/race/require.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

struct meeting_file {
    _Atomic uint32_t arrivals; /* of all ranks, at all meetings so far */
    char data[MEETING_MAX_BYTES];
    double values[MEETING_MAX_RANKS];
};

void meeting_open(struct meeting *meeting, const char *path, uint32_t rank, uint32_t ranks)
{
    CLEANUP(close_fd) int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    size_t bytes = sizeof *meeting->file;
    REQUIRE(fd >= 0 && !ftruncate(fd, (off_t)bytes), "cannot make %s: %s", path, strerror(errno));
    void *file = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(file != MAP_FAILED, "cannot map %s: %s", path, strerror(errno));
    *meeting = (struct meeting){file, rank, ranks, 0};
    meeting_wait(meeting);
    if (rank == 0)
        unlink(path);
}

void meeting_wait(struct meeting *meeting)
{
    _Atomic uint32_t *arrivals = &meeting->file->arrivals;
    meeting->arrivals += meeting->ranks;
    if (++*arrivals == meeting->arrivals)
        syscall(SYS_futex, arrivals, FUTEX_WAKE, INT_MAX);
    for (uint32_t seen; (seen = *arrivals) < meeting->arrivals;)
        syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, NULL);
}

void meeting_broadcast(struct meeting *meeting, void *data, size_t bytes)
{
    if (meeting->rank == 0)
        memcpy(meeting->file->data, data, bytes);
    meeting_wait(meeting);
    memcpy(data, meeting->file->data, bytes);
    meeting_wait(meeting);
}

double meeting_max(struct meeting *meeting, double value)
{
    double *values = meeting->file->values;
    values[meeting->rank] = value;
    meeting_wait(meeting);
    for (uint32_t rank = 0; rank < meeting->ranks; rank++)
        value = values[rank] > value ? values[rank] : value;
    meeting_wait(meeting);
    return value;
}
