/* Lanes: the core's threads. They take jobs in turn, a step each, so a long one starves none.
   They start on demand, end when idle, and are detached, so they never delay exit. */
#include "job.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { IDLE_SECONDS = 30, STACK_BYTES = 1 << 20 };

struct at_lanes {
    pthread_mutex_t lock;
    pthread_cond_t work, ended;
    at_job *first, *last;
    int limit, threads;
    int asleep, woken; /* of those asleep, how many have been signalled */
    bool closed, orphaned;
    size_t cpu_count;
    int64_t cpus[];
};

static void enqueue(at_lanes *lanes, at_job *job) {
    job->queued = true;
    job->before = lanes->last;
    job->after = NULL;
    *(lanes->last ? &lanes->last->after : &lanes->first) = job;
    lanes->last = job;
}

static void dequeue(at_lanes *lanes, at_job *job) {
    job->queued = false;
    *(job->before ? &job->before->after : &lanes->first) = job->after;
    *(job->after ? &job->after->before : &lanes->last) = job->before;
}

static void destroy(at_lanes *lanes) {
    pthread_mutex_destroy(&lanes->lock);
    pthread_cond_destroy(&lanes->work);
    pthread_cond_destroy(&lanes->ended);
    free(lanes);
}

static void settle_in(const at_lanes *lanes) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "tensors-lane");
    if (lanes->cpu_count) {
        cpu_set_t cpus;
        CPU_ZERO(&cpus);
        for (size_t i = 0; i < lanes->cpu_count; i++) {
            CPU_SET((size_t)lanes->cpus[i], &cpus);
        }
        sched_setaffinity(0, sizeof cpus, &cpus);
    }
    /* A lane that took the CPU from whoever woke it would leave that thread holding the GIL. */
    if (sched_getscheduler(0) == SCHED_OTHER) {
        pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    }
#else
    (void)lanes;
#endif
}

static void *serve(void *argument);

static int start_lane(at_lanes *lanes) {
    /* It leaves the process's signals to other threads, and takes only its own faults. */
    sigset_t blocked, old;
    sigfillset(&blocked);
    const int faults[] = {SIGBUS, SIGSEGV, SIGFPE, SIGILL};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        sigdelset(&blocked, faults[i]);
    }
    pthread_attr_t how;
    pthread_attr_init(&how);
    pthread_attr_setdetachstate(&how, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&how, STACK_BYTES);
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    int error = pthread_create(&thread, &how, serve, lanes);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    pthread_attr_destroy(&how);
    lanes->threads += !error;
    return error;
}

/* Have one more lane look at the queue. This fails only if there is none at all. */
static int summon(at_lanes *lanes) {
    if (lanes->asleep > lanes->woken) {
        lanes->woken++;
        pthread_cond_signal(&lanes->work);
        return 0;
    }
    int error = lanes->threads < lanes->limit ? start_lane(lanes) : 0;
    return lanes->threads ? 0 : error;
}

/* Take one step of the first job. The lock is held before and after. */
static void take_turn(at_lanes *lanes) {
    at_job *job = lanes->first;
    int seat = __builtin_ctzll(~job->seats);
    job->seats |= UINT64_C(1) << seat;
    dequeue(lanes, job);
    if (__builtin_popcountll(job->seats) < job->width) {
        enqueue(lanes, job);
        summon(lanes);
    }
    pthread_mutex_unlock(&lanes->lock);
    at_next next = job->error ? AT_OVER : job->kind->step(job, seat);
    pthread_mutex_lock(&lanes->lock);

    job->seats &= ~(UINT64_C(1) << seat);
    job->over |= next == AT_OVER || job->error;
    if (job->queued) {
        dequeue(lanes, job);
    }
    if (!job->over) {
        enqueue(lanes, job);
    } else if (!job->seats) {
        pthread_mutex_unlock(&lanes->lock);
        if (job->kind->finish) {
            job->kind->finish(job);
        }
        at_port_post(job->port, job);
        pthread_mutex_lock(&lanes->lock);
    }
}

/* Sleep until there is a job. False if this lane is to end. */
static bool await_job(at_lanes *lanes) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += IDLE_SECONDS;
    for (int error = 0; !lanes->first && !lanes->closed && !error;) {
        lanes->asleep++;
        error = pthread_cond_timedwait(&lanes->work, &lanes->lock, &deadline);
        lanes->asleep--;
        lanes->woken -= lanes->woken > 0;
    }
    return lanes->first;
}

static void *serve(void *argument) {
    at_lanes *lanes = argument;
    settle_in(lanes);
    pthread_mutex_lock(&lanes->lock);
    while (lanes->first || await_job(lanes)) {
        take_turn(lanes);
    }
    bool last = !--lanes->threads && lanes->orphaned;
    pthread_cond_broadcast(&lanes->ended);
    pthread_mutex_unlock(&lanes->lock);
    if (last) {
        destroy(lanes);
    }
    return NULL;
}

/* Up to `limit` lanes, which keep to these CPUs if any are given. */
AT_EXPORT at_lanes *at_lanes_new(int limit, const int64_t *cpus, size_t cpu_count) {
    at_lanes *lanes = calloc(1, sizeof *lanes + cpu_count * sizeof *cpus);
    if (lanes) {
        pthread_mutex_init(&lanes->lock, NULL);
        pthread_cond_init(&lanes->work, NULL);
        pthread_cond_init(&lanes->ended, NULL);
        lanes->limit = limit;
        lanes->cpu_count = cpu_count;
        memcpy(lanes->cpus, cpus, cpu_count * sizeof *cpus);
    }
    return lanes;
}

/* Queue a job, which goes to `port` once it is complete. After an error it has not begun. */
AT_EXPORT int at_submit(at_lanes *lanes, at_job *job, at_port *port) {
    pthread_mutex_lock(&lanes->lock);
    int error = summon(lanes);
    if (!error) {
        job->lanes = lanes;
        job->port = port;
        at_port_expect(port);
        enqueue(lanes, job);
    }
    pthread_mutex_unlock(&lanes->lock);
    return error;
}

/* A job that no lane is in, and that has nothing to finish, is complete at once: the lanes may all
   be stalled in other jobs. */
AT_EXPORT void at_job_cancel(at_job *job) {
    at_fail(job, ECANCELED);
    at_lanes *lanes = job->lanes;
    if (!lanes) {
        return;
    }
    pthread_mutex_lock(&lanes->lock);
    bool withdrawn = job->queued && !job->seats && !job->kind->finish;
    if (withdrawn) {
        dequeue(lanes, job);
        job->over = true;
    }
    pthread_mutex_unlock(&lanes->lock);
    if (withdrawn) {
        at_port_post(job->port, job);
    }
}

/* Wait until the lanes have ended. A later job still runs, on a lane that ends with it. */
AT_EXPORT void at_lanes_close(at_lanes *lanes) {
    pthread_mutex_lock(&lanes->lock);
    lanes->closed = true;
    pthread_cond_broadcast(&lanes->work);
    while (lanes->threads) {
        pthread_cond_wait(&lanes->ended, &lanes->lock);
    }
    pthread_mutex_unlock(&lanes->lock);
}

/* Give them up, when no job is left. This does not wait. */
AT_EXPORT void at_lanes_free(at_lanes *lanes) {
    pthread_mutex_lock(&lanes->lock);
    lanes->closed = lanes->orphaned = true;
    bool last = !lanes->threads;
    pthread_cond_broadcast(&lanes->work);
    pthread_mutex_unlock(&lanes->lock);
    if (last) {
        destroy(lanes);
    }
}
