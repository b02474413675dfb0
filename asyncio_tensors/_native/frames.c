/* Npy records in a file or in memory are read by two jobs. A scan lists them, Python checks their
   headers and allocates exactly what they need, and a fill puts their values there. */
#include "frame.h"
#include "guard.h"
#include "job.h"
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

enum {
    WINDOW_BYTES = 64 << 10,
    SPARSE_BYTES = 4 << 10, /* between larger records, it is quicker to read only the headers */
    READS_PER_STEP = 64,
    HINT_BYTES = 128 << 10, /* the kernel may cut a longer hint short */
    HINT_AHEAD_BYTES = 8 << 20,
    STEP_BYTES = 2 << 20,
    MOST_PARTS = 1024,
};

/* A file; or if `fd` is -1, memory at `base`. */
typedef struct {
    int64_t fd, base;
} place;

/* Memory may be the caller's mapping of a file. */
static void touch(at_job *job, place from, void (*work)(void *argument), void *argument) {
    if (from.fd >= 0) {
        work(argument);
    } else if (!at_guarded(work, argument)) {
        at_fail(job, EFAULT);
    }
}

/* Python's table for a scan. `runs` and `header_bytes` count what it has listed. */
typedef struct {
    place from;
    int64_t position, stop, size, cold;
    int64_t headers, header_room, most_runs;
    int64_t runs, header_bytes;
    at_run run[];
} listing;

typedef struct {
    at_job job;
    listing *list;
    int64_t hinted;
    bool over;
} scan;

/* List the record at the position, if `data` begins with its header. */
static bool list_record(listing *list, const uint8_t *data, int64_t nbytes) {
    uint8_t *next = at_pointer(list->headers + list->header_bytes);
    at_run *last = list->runs ? &list->run[list->runs - 1] : NULL;
    bool repeats = last && last->header_bytes <= nbytes &&
                   !memcmp(next - last->header_bytes, data, (size_t)last->header_bytes);
    at_run found = repeats ? *last : at_frame(data, nbytes);
    int64_t end = list->position + found.header_bytes + found.value_bytes;
    if (!found.count || end > list->size) {
        return false;
    }
    if (repeats) {
        last->count++;
    } else if (list->runs < list->most_runs &&
               list->header_bytes + found.header_bytes <= list->header_room) {
        memcpy(next, data, (size_t)found.header_bytes);
        list->header_bytes += found.header_bytes;
        list->run[list->runs++] = found;
    } else {
        return false;
    }
    list->position = end;
    return true;
}

/* Have the disk fetch the values too, so that it does not wait for one header after another. */
static void hint(scan *self) {
#ifdef POSIX_FADV_WILLNEED
    const listing *list = self->list;
    int64_t end = at_min(list->position + HINT_AHEAD_BYTES, list->size);
    for (self->hinted = at_max(self->hinted, list->position); self->hinted < end;
         self->hinted += HINT_BYTES) {
        posix_fadvise((int)list->from.fd, self->hinted, HINT_BYTES, POSIX_FADV_WILLNEED);
    }
#else
    (void)self;
#endif
}

static void scan_some(void *argument) {
    scan *self = argument;
    listing *list = self->list;
    uint8_t window[WINDOW_BYTES];
    for (int reads = 0; reads < READS_PER_STEP && !self->over; reads++) {
        bool dense = list->runs && list->run[list->runs - 1].value_bytes < SPARSE_BYTES;
        int64_t start = list->position;
        int64_t nbytes = at_min(dense ? WINDOW_BYTES : AT_MOST_HEADER_BYTES, list->size - start);
        const uint8_t *data = window;
        if (list->from.fd < 0) {
            data = at_pointer(list->from.base + start);
        } else {
            if (list->cold) {
                hint(self);
            }
            struct iovec part = {window, (size_t)nbytes};
            nbytes = at_read_all((int)list->from.fd, &part, 1, start);
        }
        int64_t done = 0;
        while (done < nbytes && list->position < list->stop &&
               list_record(list, data + done, nbytes - done)) {
            done = list->position - start;
        }
        self->over = !done || list->position >= list->stop;
    }
}

static at_next scan_step(at_job *job, int seat) {
    (void)seat;
    scan *self = (scan *)job;
    touch(job, self->list->from, scan_some, self);
    return self->over ? AT_OVER : AT_MORE;
}

/* List the whole records that begin from the position on and before `stop`. It ends sooner at
   anything unusual, even an error, which Python will then meet itself. */
AT_EXPORT at_job *at_scan_new(listing *list) {
    static const at_kind kind = {.step = scan_step};
    scan *self = at_job_new(sizeof *self, &kind, 1);
    if (self) {
        self->list = list;
    }
    return (at_job *)self;
}

/* A run, and where its values go, end to end. */
typedef struct {
    at_run run;
    int64_t target;
} piece;

/* Python's table for a fill. Its pieces cover the source from `start` to `end`. */
typedef struct {
    place from;
    int64_t start, end;
    int64_t size, modified; /* the file's afterwards, in nanoseconds; the size is -1 if unknown */
    piece pieces[];
} order;

typedef struct {
    at_job job;
    order *what;
    int64_t step_bytes;
    atomic_int_fast64_t claimed;
    atomic_bool over;
} fill;

/* What one step reads: the source from `start` to `end`. */
typedef struct {
    fill *job;
    int64_t start, end, queued;
    int count;
    struct iovec parts[MOST_PARTS];
    char headers[AT_MOST_HEADER_BYTES];
} share;

static void flush(share *own) {
    int64_t got = at_read_all((int)own->job->what->from.fd, own->parts, own->count, own->start);
    if (got != own->queued) {
        at_fail(&own->job->job, got < 0 ? (int)-got : ENODATA);
    }
    own->start += own->queued;
    own->queued = own->count = 0;
}

/* Of the `nbytes` at `offset`, move those that lie in the share. A header has no `target`. */
static void take(share *own, int64_t offset, int64_t nbytes, int64_t target) {
    int64_t first = at_max(offset, own->start), count = at_min(offset + nbytes, own->end) - first;
    if (count <= 0) {
        return;
    }
    place from = own->job->what->from;
    void *into = target ? at_pointer(target + first - offset) : own->headers;
    if (from.fd >= 0) {
        own->parts[own->count++] = (struct iovec){into, (size_t)count};
        own->queued += count;
        if (own->count == MOST_PARTS || first + count == own->end) {
            flush(own);
        }
    } else if (target) {
        memcpy(into, at_pointer(from.base + first), (size_t)count);
    }
}

static void fill_share(void *argument) {
    share *own = argument;
    int64_t offset = own->job->what->start;
    for (const piece *it = own->job->what->pieces; offset < own->end; it++) {
        at_run run = it->run;
        int64_t stride = run.header_bytes + run.value_bytes;
        int64_t last = at_min(run.count - 1, (own->end - offset) / stride);
        for (int64_t row = at_max(own->start - offset, 0) / stride; row <= last; row++) {
            int64_t at = offset + row * stride;
            take(own, at, run.header_bytes, 0);
            take(own, at + run.header_bytes, run.value_bytes, it->target + row * run.value_bytes);
        }
        offset += run.count * stride;
    }
}

static at_next fill_step(at_job *job, int seat) {
    (void)seat;
    fill *self = (fill *)job;
    share own;
    own.job = self;
    own.start = self->what->start + atomic_fetch_add(&self->claimed, self->step_bytes);
    own.end = at_min(own.start + self->step_bytes, self->what->end);
    own.queued = own.count = 0;
    if (own.start < own.end) {
        touch(job, self->what->from, fill_share, &own);
    }
    return own.end < self->what->end ? AT_MORE : AT_OVER;
}

static void fill_finish(at_job *job) {
    fill *self = (fill *)job;
    order *what = self->what;
    struct stat status;
    if (what->from.fd >= 0 && !at_system.fstat((int)what->from.fd, &status)) {
        what->size = status.st_size;
        what->modified = at_nanoseconds(status.st_mtim);
    }
    self->over = true;
}

/* No header may be longer than framing allows. */
AT_EXPORT at_job *at_fill_new(order *what, int64_t width) {
    static const at_kind kind = {.step = fill_step, .finish = fill_finish};
    int64_t nbytes = what->end - what->start;
    int64_t steps = at_max(1, (nbytes + STEP_BYTES / 2) / STEP_BYTES);
    fill *self = at_job_new(sizeof *self, &kind, at_min(width, steps));
    if (self) {
        self->what = what;
        self->step_bytes = nbytes / steps + 1;
    }
    return (at_job *)self;
}

/* Whether it has made its last touch of the targets. A port tells that a little later. */
AT_EXPORT bool at_fill_is_over(fill *self) { return self->over; }
