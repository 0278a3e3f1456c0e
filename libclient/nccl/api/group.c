#include "libclient/nccl/api/group.h"

#include "libclient/nccl/comm/reaper.h"
#include "proto/limits.h"

#include <string.h>

#define FEWEST_ENTRIES 16

struct group_entry {
    struct nccl_operation operation;
    bool paired, skipped; /* of a send to this rank, or its receive */
    size_t *arrays;       /* copies of the operation's, or NULL */
};

static _Thread_local struct group {
    unsigned depth, count, capacity;
    bool has_aborts;
    ncclResult_t result;
    struct group_entry *entries;
    struct list tasks;
} group;

bool group_is_open(void)
{
    return group.depth;
}

ncclResult_t group_note(ncclResult_t result)
{
    if (group.depth && !group.result)
        group.result = result;
    return result;
}

ncclResult_t group_add_task(struct task *task)
{
    ncclGroupStart();
    task_enqueue(task);
    list_append(&group.tasks, &task->node);
    return ncclGroupEnd();
}

void group_await_reapers(void)
{
    if (group.depth)
        group.has_aborts = true;
    else
        reapers_await();
}

static bool entries_grow(struct group *own)
{
    unsigned capacity = own->capacity ? 2 * own->capacity : FEWEST_ENTRIES;
    struct group_entry *entries = reallocarray(own->entries, capacity, sizeof *entries);
    if (!entries)
        return false;
    own->entries = entries;
    own->capacity = capacity;
    return true;
}

static bool entries_add(struct group *own, const struct nccl_operation *operation)
{
    size_t ranks = operation->arrays[0] ? (size_t)coll_comm_size(operation->comm->joined) : 0;
    if (own->count == own->capacity && !entries_grow(own))
        return false;
    struct group_entry *entry = &own->entries[own->count];
    *entry = (struct group_entry){.operation = *operation};
    if (ranks && !(entry->arrays = calloc(ARRAY_COUNT * ranks, sizeof(size_t))))
        return false;
    for (size_t i = 0; ranks && i < ARRAY_COUNT; i++)
        if (operation->arrays[i])
            entry->operation.arrays[i] =
                memcpy(entry->arrays + i * ranks, operation->arrays[i], ranks * sizeof(size_t));
    communicator_hold(operation->comm)->calls++;
    own->count++;
    return true;
}

ncclResult_t group_add_operation(const struct nccl_operation *operation)
{
    if (!group.depth)
        return operation_start(operation);
    if (group.count < MAX_GROUP_CALLS && entries_add(&group, operation))
        return ncclSuccess;
    /* Its peers would wait for the call, or pair it with the next. */
    coll_comm_abort(operation->comm->joined);
    if (group.count < MAX_GROUP_CALLS)
        return result_no_memory();
    return result_set(ncclInvalidUsage, "a group may have at most %d calls", MAX_GROUP_CALLS);
}

static void entries_clear(void)
{
    struct group_entry *entries = group.entries;
    for (unsigned i = 0, count = group.count; i < count; i++) {
        entries[i].operation.comm->calls--;
        communicator_drop(&entries[i].operation.comm);
        free(entries[i].arrays);
    }
    free(entries);
    group.entries = NULL;
    group.count = group.capacity = 0;
}

/* The first receive from itself, of that communicator or any, which no send has met yet. */
static struct group_entry *entry_find_receive(struct group_entry *from,
                                              const struct group_entry *end, ncclComm_t comm)
{
    for (struct group_entry *entry = from; entry < end; entry++)
        if (!entry->paired && (!comm || entry->operation.comm == comm) &&
            operation_is_with_self(&entry->operation, KIND_RECV))
            return entry;
    return NULL;
}

/* NCCL skips a send to oneself whose receive has its buffer, so other calls may use that. */
static void entries_skip_copies_in_place(struct group_entry *entries, const struct group_entry *end)
{
    struct group_entry *first = entry_find_receive(entries, end, NULL);
    for (struct group_entry *send = entries; first && send < end; send++) {
        struct group_entry *receive = operation_is_with_self(&send->operation, KIND_SEND)
                                          ? entry_find_receive(first, end, send->operation.comm)
                                          : NULL;
        if (!receive)
            continue;
        receive->paired = true;
        send->skipped = receive->skipped = send->operation.send == receive->operation.recv &&
                                           send->operation.count == receive->operation.count;
        first = entry_find_receive(first, end, NULL);
    }
}

static ncclResult_t entries_start(void)
{
    struct group_entry *entries = group.entries, *end = entries + group.count;
    ncclResult_t first = ncclSuccess;
    entries_skip_copies_in_place(entries, end);
    coll_group_start();
    for (const struct group_entry *entry = entries; entry < end; entry++) {
        ncclResult_t result = entry->skipped ? ncclSuccess : operation_start(&entry->operation);
        first = first ? first : result;
    }
    coll_status status = coll_group_end();
    /* This library has explained its own refusals better. */
    return first || group.result ? first : result_from(status);
}

ncclResult_t ncclGroupStart(void)
{
    if (!group.depth++) {
        group.has_aborts = false;
        group.result = ncclSuccess;
        list_init(&group.tasks);
    }
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclGroupStart);

ncclResult_t ncclGroupEnd(void)
{
    if (!group.depth)
        return result_set(ncclInvalidUsage, "ncclGroupEnd: no group is open");
    if (--group.depth)
        return ncclSuccess;
    ncclResult_t operations = group.count ? entries_start() : ncclSuccess;
    entries_clear();
    ncclResult_t tasks = tasks_run(&group.tasks);
    if (group.has_aborts)
        reapers_await();
    if (group.result)
        return group.result;
    return operations ? operations : tasks;
}
WITH_PROFILING_NAME(ncclGroupEnd);

/* colld has no model of time, so the estimate is NCCL's "undefined". */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    if (!info)
        return ncclGroupEnd();
    if (!group.depth)
        return result_set(ncclInvalidUsage, "ncclGroupSimulateEnd: no group is open");
    if (info->magic == SIM_INFO_MAGIC)
        info->estimatedTime = NCCL_UNDEF_FLOAT;
    else
        group_note(result_set(ncclInvalidArgument,
                              "ncclGroupSimulateEnd: simInfo needs NCCL_SIM_INFO_INITIALIZER"));
    if (--group.depth)
        return ncclSuccess;
    entries_clear();
    tasks_cancel(&group.tasks);
    return group.result;
}
WITH_PROFILING_NAME(ncclGroupSimulateEnd);
