/*
 * The API's requests. A request is a struct call that the application holds until it has seen the
 * call done. Testing or waiting drives the communicator in the caller's thread; in between, the
 * progress thread does.
 */
#include "libclient/call/call.h"
#include "libclient/progress/progress.h"

#include <errno.h>
#include <sys/eventfd.h>

static coll_status request_check(const coll_request *request, const char *function)
{
    if (!request)
        return last_error_null(function, "request");
    if (comm_check(request->call.comm, function))
        return COLL_ERR_INVALID;
    if (!request->call.started)
        return last_error_set(COLL_ERR_INVALID, "%s: the request's group has not ended", function);
    return COLL_OK;
}

coll_status coll_request_test(coll_request *request, int *done)
{
    if (request_check(request, "coll_request_test"))
        return COLL_ERR_INVALID;
    if (!done)
        return last_error_null("coll_request_test", "done");
    struct call *call = &request->call;
    struct coll_comm *comm = call->comm;
    comm_lock(comm);
    if (!call->done && !comm_progress(comm))
        comm_watch_deadlines(comm);
    *done = call->done;
    coll_status status = *done ? call_collect(call) : COLL_OK;
    comm_unlock(comm);
    return status;
}

coll_status coll_request_wait(coll_request *request)
{
    if (request_check(request, "coll_request_wait"))
        return COLL_ERR_INVALID;
    struct coll_comm *comm = request->call.comm;
    comm_lock(comm);
    comm_drive(comm, &request->call.done);
    coll_status status = call_collect(&request->call);
    comm_unlock(comm);
    return status;
}

coll_status coll_request_fd(coll_request *request, int *fd)
{
    if (request_check(request, "coll_request_fd"))
        return COLL_ERR_INVALID;
    if (!fd)
        return last_error_null("coll_request_fd", "fd");
    struct call *call = &request->call;
    comm_lock(call->comm);
    if (call->fd < 0)
        call->fd = eventfd(call->done, EFD_CLOEXEC | EFD_NONBLOCK);
    *fd = call->fd;
    coll_status status =
        *fd < 0 ? last_error_set(COLL_ERR_NO_MEMORY, "coll_request_fd: %s", strerror(errno))
                : COLL_OK;
    comm_unlock(call->comm);
    return status;
}
