/* A job's life apart from the lanes. */
#include "job.h"

#include <stdlib.h>

void *at_job_new(size_t size, const at_kind *kind, int64_t width) {
    at_job *job = calloc(1, size);
    if (job) {
        job->kind = kind;
        job->width = (int)at_max(1, at_min(width, AT_MOST_SEATS));
    }
    return job;
}

bool at_fail(at_job *job, int error) {
    int none = 0;
    return atomic_compare_exchange_strong(&job->error, &none, error);
}

AT_EXPORT int at_job_error(at_job *job) { return job->error; }

/* Do all of a job on this thread. */
AT_EXPORT void at_job_run(at_job *job) {
    job->width = 1;
    while (!job->error && job->kind->step(job, 0) == AT_MORE) {
    }
    if (job->kind->finish) {
        job->kind->finish(job);
    }
}

AT_EXPORT void at_job_free(at_job *job) {
    if (job->kind->release) {
        job->kind->release(job);
    }
    free(job);
}
