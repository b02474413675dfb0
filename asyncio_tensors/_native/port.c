/* A port holds complete jobs until Python takes them, many for one turn at the GIL. */
#include "job.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/eventfd.h>
#endif

struct at_port {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    at_job *first, *last;
    atomic_int expected; /* jobs that were submitted, and have not been taken */
    int bell[2];         /* the ends of a descriptor that is readable while there is a job, or -1 */
};

static int open_bell(int ends[2]) {
#ifdef __linux__
    ends[0] = ends[1] = eventfd(0, EFD_CLOEXEC);
    return ends[0];
#else
    if (pipe(ends)) {
        return -1;
    }
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    return ends[0];
#endif
}

AT_EXPORT at_port *at_port_new(void) {
    at_port *port = calloc(1, sizeof *port);
    if (port) {
        pthread_mutex_init(&port->lock, NULL);
        pthread_cond_init(&port->posted, NULL);
        port->bell[0] = port->bell[1] = -1;
    }
    return port;
}

/* While it has no job: give it a descriptor for an event loop to watch. -1 if none is left. */
AT_EXPORT int at_port_open(at_port *port) {
    return port->bell[0] < 0 ? open_bell(port->bell) : port->bell[0];
}

/* While it has no job: close that descriptor. */
AT_EXPORT void at_port_close(at_port *port) {
    if (port->bell[1] != port->bell[0]) {
        close(port->bell[1]);
    }
    if (port->bell[0] >= 0) {
        close(port->bell[0]);
    }
    port->bell[0] = port->bell[1] = -1;
}

/* It holds one ring at most, so neither call can block. */
/* NOLINTBEGIN(clang-analyzer-unix.BlockInCriticalSection) */
static void set_bell(const at_port *port, bool ringing) {
    uint64_t one = 1;
    while (port->bell[0] >= 0 &&
           (ringing ? write(port->bell[1], &one, sizeof one)
                    : read(port->bell[0], &one, sizeof one)) < 0 &&
           errno == EINTR) {
    }
}
/* NOLINTEND(clang-analyzer-unix.BlockInCriticalSection) */

void at_port_expect(at_port *port) { port->expected++; }

AT_EXPORT int at_port_expected(at_port *port) { return port->expected; }

void at_port_post(at_port *port, at_job *job) {
    pthread_mutex_lock(&port->lock);
    if (!port->first) {
        set_bell(port, true);
    }
    job->after = NULL;
    *(port->first ? &port->last->after : &port->first) = job;
    port->last = job;
    pthread_cond_signal(&port->posted);
    pthread_mutex_unlock(&port->lock);
}

/* The job that was posted first, or null. */
AT_EXPORT at_job *at_port_peek(at_port *port) {
    pthread_mutex_lock(&port->lock);
    at_job *job = port->first;
    pthread_mutex_unlock(&port->lock);
    return job;
}

/* The same, which is removed. */
AT_EXPORT at_job *at_port_take(at_port *port) {
    pthread_mutex_lock(&port->lock);
    at_job *job = port->first;
    if (job) {
        port->first = job->after;
        if (!port->first) {
            set_bell(port, false);
        }
        if (!--port->expected) {
            pthread_cond_broadcast(&port->posted);
        }
    }
    pthread_mutex_unlock(&port->lock);
    return job;
}

/* Until a job is complete, or none is expected. */
AT_EXPORT void at_port_wait(at_port *port) {
    pthread_mutex_lock(&port->lock);
    while (!port->first && port->expected) {
        pthread_cond_wait(&port->posted, &port->lock);
    }
    pthread_mutex_unlock(&port->lock);
}

/* All of its jobs must have been taken. */
AT_EXPORT void at_port_free(at_port *port) {
    at_port_close(port);
    pthread_mutex_destroy(&port->lock);
    pthread_cond_destroy(&port->posted);
    free(port);
}
