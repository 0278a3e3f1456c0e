#include "daemon/device/host.h"

#include "daemon/device/region.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* In elements. Slices keep the operands' alignment, and are long enough to run at full speed. */
#define SLICE_UNIT 1024
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define UNMAP_SLICE (64 * MIB)

/* Runs the elements after the first `done`, as far as the allowance goes. Returns those left. */
static uint64_t host_run_slice(const struct work *work, uint64_t *done, int64_t *allowance)
{
    const struct reduce_job *job = &work->job;
    size_t input_size = job->wide_inputs ? sizeof(float) : dtype_size(job->dtype);
    size_t output_size = job->wide_outputs ? sizeof(float) : dtype_size(job->dtype);
    uint64_t cost = job->input_count * input_size + job->output_count * output_size;
    const void *inputs[REDUCE_MAX_OPERANDS];
    void *outputs[REDUCE_MAX_OPERANDS + 1];
    for (uint32_t i = 0; i < job->input_count; i++)
        inputs[i] = (const char *)job->inputs[i] + *done * input_size;
    for (uint32_t i = 0; i < job->output_count; i++)
        outputs[i] = (char *)job->outputs[i] + *done * output_size;

    uint64_t affordable = divide_up((uint64_t)*allowance, max_u64(cost, 1));
    struct work slice = *work;
    slice.job.inputs = inputs;
    slice.job.outputs = outputs;
    slice.job.count = min_u64(job->count - *done, round_up(affordable, SLICE_UNIT));
    slice.bytes = slice.job.count * output_size;
    work_run_on_cpu(&slice);
    *allowance -= (int64_t)(slice.job.count * cost);
    *done += slice.job.count;
    return job->count - *done;
}

/* The executor offers refused work again, and that is when interrupted work goes on. */
static enum device_start host_start(UNUSED struct device *device, const struct work *work,
                                    struct device_user *user, UNUSED struct error *err)
{
    if (*user->allowance <= 0)
        return DEVICE_FULL;
    if (!user->interrupted.step) {
        user->interrupted.step = work->step;
        user->interrupted.round = work->round;
        user->interrupted.done = 0;
    }
    if (user->interrupted.step != work->step || user->interrupted.round != work->round ||
        host_run_slice(work, &user->interrupted.done, user->allowance))
        return DEVICE_FULL;
    user->interrupted.step = NULL;
    return DEVICE_DONE;
}

void host_empty_mapping(void *base, size_t bytes)
{
    for (size_t done = 0; bytes > UNMAP_SLICE && done < bytes; done += UNMAP_SLICE)
        madvise((char *)base + done, min_u64(bytes - done, UNMAP_SLICE), MADV_DONTNEED);
}

static void host_unmap(UNUSED struct device *device, struct region *region)
{
    /* Other ranks may still map it. Only memory that its owner gave up is taken from under them. */
    if (region->discard && !region->is_pool)
        fallocate(region->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)region->bytes);
    host_empty_mapping(region->base, region->bytes);
    munmap(region->base, region->bytes);
}

static const struct device_ops host_ops = {host_start, host_unmap};
struct device host_device = {.ops = &host_ops, .number = PLAN_HOST};

coll_status host_create_file(const char *name, size_t bytes, int *fd, struct error *err)
{
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && !ftruncate(*fd, (off_t)bytes) && !fcntl(*fd, F_ADD_SEALS, SEALS))
        return COLL_OK;
    error_format(err, COLL_ERR_NO_MEMORY, "colld cannot create %zu bytes of shared memory: %s",
                 bytes, strerror(errno));
    close_fd(fd);
    return COLL_ERR_NO_MEMORY;
}

/* A mapping of huge pages could fault, when there are none left. */
coll_status host_check_file(int fd, size_t bytes, struct error *err)
{
    struct stat file;
    struct statfs system;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & SEALS) != SEALS || fstatfs(fd, &system) ||
        system.f_type != TMPFS_MAGIC || fstat(fd, &file) || (uint64_t)file.st_size != bytes)
        return error_set(err, COLL_ERR_INVALID, "colld was not given a sealed memfd of %zu bytes",
                         bytes);
    return COLL_OK;
}

coll_status host_allocate(struct region *region, size_t bytes, struct error *err)
{
    /* Pages come only when touched, too late to refuse, so refuse what can never fit. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE), all = (size_t)sysconf(_SC_PHYS_PAGES) * page;
    if (bytes > all)
        return error_set(err, COLL_ERR_NO_MEMORY,
                         "cannot allocate %zu bytes: this node has %zu bytes of memory", bytes,
                         all);
    bytes = round_up(bytes, page);
    if (region->fd >= 0 ? host_check_file(region->fd, bytes, err)
                        : host_create_file("colld-memory", bytes, &region->fd, err))
        return err->status;
    return host_map(region, bytes, err);
}

coll_status host_map(struct region *region, size_t bytes, struct error *err)
{
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, region->fd, 0);
    if (base == MAP_FAILED)
        return error_set(err, COLL_ERR_NO_MEMORY, "colld cannot map %zu bytes: %s", bytes,
                         strerror(errno));
    madvise(base, bytes, MADV_DONTDUMP);
    region->device = &host_device;
    region->base = base;
    region->bytes = bytes;
    return COLL_OK;
}
