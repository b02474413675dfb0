/* A chain is a short list of file calls, which ends at the first error. */
#include "job.h"
#include "system.h"

#include <errno.h>
#include <sys/file.h>

enum { WRITE, SYNC, LOCK, UNLOCK, CHECK };

typedef struct {
    int64_t kind, fd;
    int64_t data, length; /* the bytes to write, or the path to check */
    int64_t number;       /* the offset to write at; or the size to check, unless it is negative */
} call;

typedef struct {
    at_job job;
    const call *calls;
    int64_t count, done;
} chain_job;

static int64_t check(const call *call) {
    struct stat opened, named;
    int64_t result = at_system.fstat((int)call->fd, &opened);
    result = result ? result : at_system.stat(at_pointer(call->data), &named);
    if (result) {
        return result == -ENOTDIR ? -ENOENT : result;
    }
    if (opened.st_dev != named.st_dev || opened.st_ino != named.st_ino) {
        return -ENOENT;
    }
    return call->number < 0 || call->number == named.st_size ? 0 : -ESTALE;
}

static int64_t make(const call *call) {
    struct iovec data = {at_pointer(call->data), (size_t)call->length};
    switch (call->kind) {
    case WRITE:
        return at_write_all((int)call->fd, &data, 1, call->number);
    case SYNC:
        return at_system.fdatasync((int)call->fd);
    case LOCK:
        return at_system.flock((int)call->fd, LOCK_EX | LOCK_NB);
    case UNLOCK:
        at_system.flock((int)call->fd, LOCK_UN); /* what was done under the lock stands */
        return 0;
    default:
        return check(call);
    }
}

static at_next step(at_job *base, int seat) {
    (void)seat;
    chain_job *job = (chain_job *)base;
    if (job->done == job->count) {
        return AT_OVER;
    }
    int64_t result = make(&job->calls[job->done]);
    if (result >= 0) {
        job->done++;
    } else if (result != -EINTR) {
        at_fail(base, (int)-result);
    }
    return AT_MORE;
}

AT_EXPORT at_job *at_chain_new(const call *calls, int64_t count) {
    static const at_kind kind = {.step = step};
    chain_job *job = at_job_new(sizeof *job, &kind, 1);
    if (job) {
        job->calls = calls;
        job->count = count;
    }
    return (at_job *)job;
}

AT_EXPORT int64_t at_chain_done(const at_job *job) { return ((const chain_job *)job)->done; }
