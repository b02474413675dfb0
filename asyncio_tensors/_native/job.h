/* A job is work that lanes do a step at a time. Each kind has an `at_job` as its first member. */
#ifndef AT_JOB_H
#define AT_JOB_H

#include "core.h"

enum { AT_MOST_SEATS = 64 };

typedef enum {
    AT_MORE, /* call again */
    AT_OVER, /* there is nothing more to begin; the job is complete once every step has returned */
} at_next;

typedef struct at_job at_job;
typedef struct at_lanes at_lanes;
typedef struct at_port at_port;

typedef struct {
    /* Do about a millisecond of work, or one call that blocks. Steps that run at once have
       different seats, each below the job's width. None begins once the job has an error. */
    at_next (*step)(at_job *job, int seat);
    /* If not null: called once after the last step, even if there was none, and may block. */
    void (*finish)(at_job *job);
    /* If not null: frees what the job owns, apart from itself. It must not block. */
    void (*release)(at_job *job);
} at_kind;

struct at_job {
    const at_kind *kind;
    int width;
    atomic_int error; /* the first errno; ECANCELED if it was cancelled */
    /* The rest belongs to its lanes, and then to its port. */
    at_lanes *lanes;
    at_port *port;
    at_job *before, *after;
    uint64_t seats;
    bool queued, over;
};

/* Zeroed memory for a job of `size` bytes, in which up to `width` lanes may work at once. */
void *at_job_new(size_t size, const at_kind *kind, int64_t width);

/* Stop a job, from one of its steps. False if it had an error already. */
bool at_fail(at_job *job, int error);

/* Say that one more job will be posted. */
void at_port_expect(at_port *port);

/* Hand over a complete job. It may be freed at once. */
void at_port_post(at_port *port, at_job *job);

#endif
