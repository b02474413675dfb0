/* An upload takes ranges of files or of memory to a device, through slots of the staging ring.

   A seat has a stream and one or two slots. A step waits for the event of its seat's next slot,
   fills the slot, queues its copies and records the event again. A device may stall, so uploads
   have lanes of their own. The job ends early once somebody waits for a slot. */
#include "crc.h"
#include "device.h"
#include "guard.h"
#include "job.h"
#include "move.h"
#include "span.h"
#include "system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { SECTOR = 4096, RUN_ALIGNMENT = 64, MOST_PARTS = 1024, CAPTURE_RELAXED = 2 };

/* A row of Python's table. The source is a file, with offsets for addresses, unless `fd` is -1.
   `uncached` is the same file opened with O_DIRECT, or -1. No part ends inside a `granule`. */
typedef struct {
    int64_t fd, uncached;
    side source;
    int64_t target, nbytes, granule, summed;
} piece;

/* A row of the other table. Seat n has rows n and n + width, which name one stream. */
typedef struct {
    int64_t address, stream, event;
} slot;

/* Python reads these back. */
typedef struct {
    atomic_int_least64_t device_error, fill_nanoseconds, wait_nanoseconds;
    int64_t nbytes, reported;
    part *parts;
} outcome;

typedef struct {
    at_job job;
    const at_device *device;
    const piece *pieces;
    const int64_t *spans;
    const slot *slots;
    const atomic_int *wanted;
    int64_t slot_count, step_count;
    int64_t *steps;  /* the first part of each, and then the number of parts */
    int64_t *places; /* of each part, in its slot */
    atomic_int_fast64_t next_step;
    bool second[AT_MOST_SEATS], recorded[2 * AT_MOST_SEATS];
    outcome outcome;
} upload;

static int64_t round_up(int64_t number, int64_t unit) { return (number + unit - 1) / unit * unit; }

enum { FAULT = -1 }; /* no driver's code: the target is a mapped file that was cut short */

static bool succeeded(upload *self, int code) {
    if (code == FAULT) {
        at_fail(&self->job, EFAULT);
    } else if (code && at_fail(&self->job, EIO)) {
        self->outcome.device_error = code;
    }
    return !code;
}

static bool is_usable(upload *self) {
    return succeeded(self, self->device->usable && !self->device->usable());
}

/* Call one of the device's functions, if it has that. False if it fails, and the job with it. */
#define CALL(self, name, ...)                                                                      \
    (!(self)->device->name ||                                                                      \
     (is_usable(self) && succeeded(self, (self)->device->name(__VA_ARGS__))))

/* Select the device on this lane, and wait until it has finished with a slot. */
static bool settle(upload *self, int64_t number) {
    int64_t began = at_now();
    bool ready =
        CALL(self, select, self->device->context) &&
        CALL(self, exchange_capture, &(int){CAPTURE_RELAXED}) &&
        (!self->recorded[number] || CALL(self, wait, at_pointer(self->slots[number].event)));
    self->recorded[number] = false;
    self->outcome.wait_nanoseconds += at_now() - began;
    return ready;
}

static int64_t offset_of(const upload *self, const part *it) {
    return self->pieces[it->piece].source.start + it->start;
}

/* Whether one read takes both. */
static bool follows(const upload *self, const part *before, const part *it) {
    const piece *first = self->pieces + before->piece, *second = self->pieces + it->piece;
    return first->fd >= 0 && first->fd == second->fd && first->uncached == second->uncached &&
           offset_of(self, before) + before->nbytes == offset_of(self, it);
}

typedef struct {
    upload *self;
    part *first, *end;
    char *memory;
} turn;

static char *place_of(const turn *own, const part *it) {
    return own->memory + own->self->places[it - own->self->outcome.parts];
}

/* Read the parts that follow one another in a file, and give the next part. */
static part *read_run(const turn *own, part *first) {
    upload *self = own->self;
    const piece *head = self->pieces + first->piece;
    char *target = place_of(own, first);
    int64_t offset = offset_of(self, first), nbytes = first->nbytes, skip = offset % SECTOR;
    part *next = first + 1;
    for (; next < own->end && follows(self, next - 1, next); next++) {
        nbytes += next->nbytes;
    }
    if (head->uncached >= 0) { /* if it fails, an ordinary read says whose fault that is */
        struct iovec sectors = {target - skip, (size_t)round_up(skip + nbytes, SECTOR)};
        if (at_system.preadv((int)head->uncached, &sectors, 1, offset - skip) >= skip + nbytes) {
            return next;
        }
    }
    int64_t got = at_read_all((int)head->fd, &(struct iovec){target, (size_t)nbytes}, 1, offset);
    if (got != nbytes) {
        next[-1].outcome = got < 0 ? MOVED : CUT_SHORT;
        at_fail(&self->job, got < 0 ? (int)-got : ENODATA);
    }
    return next;
}

static void fill(void *argument) {
    const turn *own = argument;
    upload *self = own->self;
    for (part *it = own->first, *filled = it; it < own->end && !self->job.error; it++) {
        const piece *whole = self->pieces + it->piece;
        char *target = place_of(own, it);
        if (whole->fd >= 0) {
            filled = it < filled ? filled : read_run(own, it);
        } else if (whole->source.span) {
            at_gather(target, (const at_span *)(self->spans + whole->source.span),
                      at_pointer(whole->source.base), offset_of(self, it), it->nbytes);
        } else {
            memcpy(target, at_pointer(whole->source.base + offset_of(self, it)),
                   (size_t)it->nbytes);
        }
        if (whole->summed) {
            it->crc = at_crc(0, target, (size_t)it->nbytes);
        }
    }
}

static at_next step(at_job *job, int seat) {
    upload *self = (upload *)job;
    if (*self->wanted && self->next_step >= self->slot_count) {
        return AT_OVER;
    }
    int64_t number = self->next_step++, index = seat + self->second[seat] * job->width;
    if (number >= self->step_count || !settle(self, index)) {
        return AT_OVER;
    }
    self->second[seat] = index == seat && seat + job->width < self->slot_count;
    const slot *taken = self->slots + index;
    part *parts = self->outcome.parts;
    turn own = {self, parts + self->steps[number], parts + self->steps[number + 1],
                at_pointer(taken->address)};
    int64_t began = at_now();
    if (!at_guarded(fill, &own)) { /* the caller's memory may be a mapped file */
        at_fail(job, EFAULT);
    }
    self->outcome.fill_nanoseconds += at_now() - began;
    void *stream = at_pointer(taken->stream);
    for (const part *it = own.first; it < own.end && !job->error; it++) {
        uint64_t target = (uint64_t)(self->pieces[it->piece].target + it->start);
        (void)CALL(self, copy, target, place_of(&own, it), (size_t)it->nbytes, stream);
    }
    self->recorded[index] = !job->error && CALL(self, record, at_pointer(taken->event), stream);
    return number + 1 < self->step_count ? AT_MORE : AT_OVER;
}

/* After an error the streams may still be busy, and Python waits for them. */
static void finish(at_job *job) {
    upload *self = (upload *)job;
    for (int64_t number = 0; number < self->slot_count && !job->error; number++) {
        if (self->recorded[number]) {
            settle(self, number);
        }
    }
    outcome *done = &self->outcome;
    const part *end = done->parts + self->steps[at_min(self->next_step, self->step_count)];
    for (const part *it = done->parts; it < end; it++) {
        done->nbytes += it->nbytes;
        if (it->outcome != MOVED || self->pieces[it->piece].summed) {
            done->parts[done->reported++] = *it;
        }
    }
}

static void release(at_job *job) {
    upload *self = (upload *)job;
    free(self->outcome.parts);
    free(self->places);
    free(self->steps);
}

/* Cut the pieces, after their first `skip` bytes, into at most `most` steps, and give the number of
   parts. It only counts them until there are tables to fill. */
static int64_t cut(upload *self, int64_t count, int64_t skip, int64_t slot_bytes, int64_t most) {
    part last = {0}, it = {0};
    for (; it.piece < count && skip >= self->pieces[it.piece].nbytes; it.piece++) {
        skip -= self->pieces[it.piece].nbytes;
    }
    int64_t parts = 0, held = 0, used = 0;
    for (it.start = skip, self->step_count = 0; it.piece < count;) {
        const piece *whole = self->pieces + it.piece;
        if (!held || !follows(self, &last, &it)) {
            used = whole->uncached < 0 ? round_up(used, RUN_ALIGNMENT)
                                       : round_up(used, SECTOR) + offset_of(self, &it) % SECTOR;
        }
        it.nbytes = at_min(whole->nbytes - it.start, slot_bytes - used);
        it.nbytes -= it.nbytes % whole->granule;
        if (it.nbytes <= 0 || held == MOST_PARTS) {
            if (self->step_count == most || !held) {
                break;
            }
            held = used = 0;
            continue;
        }
        self->step_count += !held++;
        if (self->steps) {
            self->outcome.parts[parts] = it;
            self->places[parts] = used;
            self->steps[self->step_count] = parts + 1;
        }
        parts++;
        used += it.nbytes;
        last = it;
        it.start = (it.start + it.nbytes) % whole->nbytes;
        it.piece += !it.start;
    }
    return parts;
}

/* The tables must last as long as the job. No piece is empty, a slot is whole pages with room for
   any granule, and there are one or two slots for each seat. */
AT_EXPORT at_job *at_upload_new(const at_device *device, const piece *pieces, int64_t count,
                                const int64_t *spans, int64_t skip, int64_t most_steps,
                                const slot *slots, int64_t slot_count, int64_t slot_bytes,
                                int64_t width, const atomic_int *wanted) {
    static const at_kind kind = {.step = step, .finish = finish, .release = release};
    upload *self = at_job_new(sizeof *self, &kind, width);
    if (!self) {
        return NULL;
    }
    self->device = device;
    self->pieces = pieces;
    self->spans = spans;
    self->slots = slots;
    self->slot_count = slot_count;
    self->wanted = wanted;
    size_t room = (size_t)cut(self, count, skip, slot_bytes, most_steps) + 1;
    self->outcome.parts = calloc(room, sizeof *self->outcome.parts);
    self->places = calloc(room, sizeof *self->places);
    self->steps = calloc(room, sizeof *self->steps);
    if (!self->outcome.parts || !self->places || !self->steps) {
        release(&self->job);
        free(self);
        return NULL;
    }
    cut(self, count, skip, slot_bytes, most_steps);
    return &self->job;
}

AT_EXPORT int64_t at_upload_steps(const upload *self) { return self->step_count; }

AT_EXPORT const outcome *at_upload_outcome(const upload *self) { return &self->outcome; }

/* All that `cpu:N` needs of a table: the lane itself is its copy engine. */
AT_EXPORT int at_copy_to_host(uint64_t target, const void *source, size_t nbytes, void *stream) {
    (void)stream;
    return at_copy(at_pointer((int64_t)target), source, nbytes) ? 0 : FAULT;
}
