/* A port holds complete jobs until Python takes them, many for one turn at the GIL. */
#include "job.h"

#include <pthread.h>
#include <stdlib.h>

struct at_port {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    at_job *first, *last;
};

AT_EXPORT at_port *at_port_new(void) {
    at_port *port = calloc(1, sizeof *port);
    if (port) {
        pthread_mutex_init(&port->lock, NULL);
        pthread_cond_init(&port->posted, NULL);
    }
    return port;
}

void at_port_post(at_port *port, at_job *job) {
    pthread_mutex_lock(&port->lock);
    job->after = NULL;
    *(port->first ? &port->last->after : &port->first) = job;
    port->last = job;
    pthread_cond_signal(&port->posted);
    pthread_mutex_unlock(&port->lock);
}

/* The job that was posted first, or null. */
AT_EXPORT at_job *at_port_take(at_port *port) {
    pthread_mutex_lock(&port->lock);
    at_job *job = port->first;
    if (job) {
        port->first = job->after;
    }
    pthread_mutex_unlock(&port->lock);
    return job;
}

AT_EXPORT void at_port_wait(at_port *port) {
    pthread_mutex_lock(&port->lock);
    while (!port->first) {
        pthread_cond_wait(&port->posted, &port->lock);
    }
    pthread_mutex_unlock(&port->lock);
}

/* All of its jobs must have been taken. */
AT_EXPORT void at_port_free(at_port *port) {
    pthread_mutex_destroy(&port->lock);
    pthread_cond_destroy(&port->posted);
    free(port);
}
