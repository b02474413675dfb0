/* Receives npy records from a socket or a pipe while they keep coming. One `readv` takes a large
   record's values, into a block of their own, and the start of the next header. Small records are
   copied out of a window, and share a block.

   It only decides where bytes go, and drops none. So Python can go on from any point: after a
   header that its parser refuses, or with a peer that has fallen silent, whom it times itself. */
#include "blocks.h"
#include "frame.h"
#include "job.h"
#include "system.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    SMALL_BYTES = 64 << 10,
    SHARED_BYTES = 256 << 10,
    LOOK_AHEAD_BYTES = 1 << 10,
    ALIGNMENT = 16,
    MILLISECOND = 1000000,
    SILENCE = 2 * MILLISECOND,
    LONGEST = 50 * MILLISECOND,
};

/* A run, and its values. The first run in a block has that block's size, and owns it. */
typedef struct {
    at_run run;
    int64_t values, block_bytes;
} placed;

/* Python's table. Times are in nanoseconds. */
typedef struct {
    int64_t fd, cache_bytes;
    int64_t nbytes;   /* of the records so far */
    int64_t patience; /* how long Python takes to respond, which makes batches worth waiting for */
    int64_t window, window_bytes, headers, header_room, most_runs;
    int64_t start, end; /* the window's bytes that are in no run */
    int64_t
        large; /* the last record was, so the next one's values are unlikely to fit the window */
    int64_t runs, header_bytes;
    int64_t lacking; /* of the last run's values */
    int64_t needed;  /* the room for the next record, if that is what it stopped for */
    int64_t flowing; /* it stopped between records, and another job may go on */
    int64_t error;   /* that of a read, which the system tells only once */
    placed run[];
} intake;

typedef struct {
    at_job job;
    intake *it;
    placed *shared; /* owns the block for small records */
    int64_t shared_used, began;
    int64_t values_end; /* of the last record */
    atomic_int_fast64_t room, ended;
} receive;

static int64_t whole_pages(int64_t nbytes) { return nbytes + (-nbytes & (getpagesize() - 1)); }

static void close_shared(receive *self) {
    if (self->shared) {
        int64_t kept = whole_pages(at_max(self->shared_used, 1));
        at_block_give_end(self->shared->values + kept, SHARED_BYTES - kept, self->it->cache_bytes);
        self->shared->block_bytes = kept;
        self->shared = NULL;
    }
}

/* Find memory for the values of a new run. */
static bool allocate(receive *self, placed *row) {
    int64_t nbytes = row->run.value_bytes;
    if (nbytes > SMALL_BYTES) {
        row->values = at_block_take(whole_pages(nbytes));
        row->block_bytes = whole_pages(nbytes);
        return row->values;
    }
    int64_t offset = self->shared_used + (-self->shared_used & (ALIGNMENT - 1));
    if (!self->shared || offset + nbytes > SHARED_BYTES) {
        close_shared(self);
        row->values = at_block_take(SHARED_BYTES);
        if (!row->values) {
            return false;
        }
        self->shared = row;
        offset = 0;
    }
    row->values = self->shared->values + offset;
    self->shared_used = offset + nbytes;
    return true;
}

/* Add a record to the last run or to a new one. The address for its values, or 0. */
static int64_t add(receive *self, at_run found, const uint8_t *header) {
    intake *it = self->it;
    uint8_t *next = at_pointer(it->headers + it->header_bytes);
    placed *row = &it->run[it->runs];
    if (it->runs > 0 && self->shared && !it->large &&
        row[-1].run.header_bytes == found.header_bytes &&
        !memcmp(next - found.header_bytes, header, (size_t)found.header_bytes) &&
        self->shared_used + found.value_bytes <= SHARED_BYTES) {
        self->shared_used += found.value_bytes;
        return row[-1].values + row[-1].run.count++ * found.value_bytes;
    }
    if (it->runs == it->most_runs || it->header_bytes + found.header_bytes > it->header_room) {
        it->flowing = true;
        return 0;
    }
    *row = (placed){found, 0, 0};
    if (!allocate(self, row)) {
        return 0;
    }
    memcpy(next, header, (size_t)found.header_bytes);
    it->header_bytes += found.header_bytes;
    it->runs++;
    it->large = found.value_bytes > SMALL_BYTES;
    return row->values;
}

/* Take records out of the window until it has to be read into. False if the job is over. */
static bool cut(receive *self, bool due) {
    intake *it = self->it;
    while (!it->lacking) {
        const uint8_t *data = at_pointer(it->window + it->start);
        int64_t held = it->end - it->start;
        at_run found = at_frame(data, held);
        int64_t nbytes = found.header_bytes + found.value_bytes;
        int64_t room = self->room - it->nbytes;
        bool usual = found.count || at_header_is_short(data, held);
        if (!usual || nbytes > room || (due && it->runs && (!found.count || nbytes > held))) {
            it->needed = nbytes > room ? nbytes : 0;
            it->flowing = usual;
            return false;
        }
        if (!found.count || (nbytes > held && found.value_bytes <= SMALL_BYTES)) {
            memmove(at_pointer(it->window), data, (size_t)held);
            it->start = 0;
            it->end = held;
            it->large &= !found.count;
            return true;
        }
        int64_t values = add(self, found, data);
        if (!values) {
            return false;
        }
        int64_t taken = at_min(nbytes, held);
        memcpy(at_pointer(values), data + found.header_bytes, (size_t)(taken - found.header_bytes));
        it->start += taken;
        it->nbytes += nbytes;
        it->lacking = nbytes - taken;
        self->values_end = values + found.value_bytes;
    }
    it->start = it->end = 0;
    return true;
}

/* False at the end of the stream, or after an error. */
static bool read_some(receive *self) {
    intake *it = self->it;
    int64_t space = it->window_bytes - it->end;
    struct iovec parts[] = {
        {at_pointer(self->values_end - it->lacking), (size_t)it->lacking},
        {at_pointer(it->window + it->end),
         (size_t)(it->large ? at_min(space, LOOK_AHEAD_BYTES) : space)},
    };
    int64_t got = at_system.readv((int)it->fd, parts + !it->lacking, 2 - !it->lacking);
    if (got <= 0) {
        bool again = got == -EAGAIN || got == -EINTR;
        it->error = again ? 0 : -got;
        return again;
    }
    it->end += at_max(got - it->lacking, 0);
    it->lacking = at_max(it->lacking - got, 0);
    return true;
}

static at_next step(at_job *job, int seat) {
    (void)seat;
    receive *self = (receive *)job;
    intake *it = self->it;
    self->began = self->began ? self->began : at_now();
    int64_t age = at_now() - self->began;
    if (!cut(self, age > MILLISECOND + 2 * it->patience) || age > LONGEST) {
        return AT_OVER;
    }
    bool deliverable = it->runs && !it->lacking;
    int64_t wait = deliverable ? at_max(it->patience - age, 0) : SILENCE + it->patience;
    /* The descriptor may be the caller's, and in blocking mode. */
    if (poll(&(struct pollfd){(int)it->fd, POLLIN, 0}, 1, (int)(wait / MILLISECOND)) <= 0) {
        it->flowing = deliverable;
        return AT_OVER;
    }
    return read_some(self) ? AT_MORE : AT_OVER;
}

static void finish(at_job *job) {
    receive *self = (receive *)job;
    close_shared(self);
    self->ended = at_now();
}

static void release(at_job *job) {
    const intake *it = ((receive *)job)->it;
    for (const placed *row = it->run; row < it->run + it->runs; row++) {
        if (row->block_bytes) {
            at_block_give(row->values, row->block_bytes, it->cache_bytes);
        }
    }
}

/* The window must be larger than a small record with its header. To take over a block, set its
   size in the table to 0. */
AT_EXPORT at_job *at_receive_new(intake *it) {
    static const at_kind kind = {.step = step, .finish = finish, .release = release};
    receive *self = at_job_new(sizeof *self, &kind, 1);
    if (self) {
        self->it = it;
    }
    return (at_job *)self;
}

/* At any time: let its records come to this many bytes in all. */
AT_EXPORT void at_receive_allow(receive *self, int64_t room) { self->room = room; }

/* How long ago it made its last touch of the table; 0 until then. A port tells a little later. */
AT_EXPORT int64_t at_receive_over_for(receive *self) {
    int64_t ended = self->ended;
    return ended ? at_max(at_now() - ended, 1) : 0;
}
