#include "libclient/nccl/comm/task.h"

#include "base/mailbox.h"

#include <string.h>

struct task *task_new(coll_status (*run)(struct task *), ncclComm_t comm, int exclude_count)
{
    struct task *task = calloc(1, sizeof *task + (size_t)exclude_count * sizeof *task->exclude);
    if (!task)
        return NULL;
    task->run = run;
    task->comm = communicator_hold(comm);
    task->blocking = !comm || comm->config.blocking;
    task->exclude_count = exclude_count;
    return task;
}

void task_free(struct task *task)
{
    communicator_drop(&task->comm);
    communicator_drop(&task->new_comm);
    free(task);
}

void task_enqueue(struct task *task)
{
    if (task->comm)
        task->position = task->comm->tasks_queued++;
    if (task->new_comm)
        task->new_comm->tasks_queued++;
}

coll_status task_note(struct task *task, coll_status status)
{
    return status ? error_set(&task->err, status, "%s", coll_last_error()) : COLL_OK;
}

coll_status task_check_revoked(struct task *task)
{
    return task->comm->revoked
               ? error_set(&task->err, COLL_ERR_ABORTED, "the communicator was aborted or revoked")
               : COLL_OK;
}

static void task_perform(struct task *task)
{
    if (task->comm)
        communicator_await_tasks(task->comm, task->position);
    if (!task->err.status)
        task->run(task);
    task->result = result_from_error(&task->err);
    /* A blocking caller hears of a failure itself, and its parent may be sound. */
    ncclComm_t failed = task->new_comm || task->blocking ? task->new_comm : task->comm;
    if (task->result && failed)
        communicator_fail(failed, task->result, task->err.text);
    /* Once the one that the program polls is ready, so is the other. */
    ncclComm_t ended[] = {task->new_comm, task->comm};
    for (int i = 0; i < 2; i++)
        if (ended[i ^ task->follows_new_comm])
            communicator_end_task(ended[i ^ task->follows_new_comm]);
}

static void *task_thread(void *argument)
{
    struct task *task = argument;
    task_perform(task);
    if (!task->blocking)
        task_free(task);
    return NULL;
}

/* Returns whether the task now runs detached. */
static bool task_start(struct task *task)
{
    pthread_t thread;
    bool blocking = task->blocking;
    int error = thread_start(&thread, "collnccl", task_thread, task);
    if (error) {
        error_format(&task->err, COLL_ERR_NO_MEMORY, "cannot start a thread: %s", strerror(error));
    } else if (blocking) {
        task->thread = thread;
        task->has_thread = true;
    } else {
        pthread_detach(thread);
    }
    return !error && !blocking;
}

static ncclResult_t task_finish(struct task *task)
{
    if (task->has_thread)
        pthread_join(task->thread, NULL);
    else
        task_perform(task);
    ncclResult_t result = task->result;
    if (result && task->new_comm) {
        *task->handle = NULL;
        communicator_close(task->new_comm);
    }
    task_free(task);
    return result;
}

static ncclResult_t tasks_finish(struct list *tasks)
{
    ncclResult_t first = ncclSuccess;
    list_for_each(struct task, task, tasks, node) {
        list_remove(&task->node);
        ncclResult_t result = task_finish(task);
        first = first ? first : result;
    }
    return first;
}

ncclResult_t tasks_run(struct list *tasks)
{
    bool alone = tasks->next == tasks->previous, in_progress = false;
    struct list awaited;
    list_init(&awaited);
    list_for_each(struct task, task, tasks, node) {
        list_remove(&task->node);
        if ((alone && task->blocking) || !task_start(task))
            list_append(&awaited, &task->node);
        else
            in_progress = true;
    }
    ncclResult_t result = tasks_finish(&awaited);
    return !result && in_progress ? ncclInProgress : result;
}

void tasks_cancel(struct list *tasks)
{
    list_for_each(struct task, task, tasks, node) {
        task->blocking = true;
        error_format(&task->err, COLL_ERR_INVALID, "its group was only simulated");
    }
    tasks_finish(tasks);
}
