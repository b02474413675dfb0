/* A move takes ranges of files or of memory to spans of memory, with a cast and a CRC-32. */
#include "move.h"
#include "cast.h"
#include "crc.h"
#include "guard.h"
#include "job.h"
#include "span.h"
#include "system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    BLOCK_BYTES = 128 << 10, /* stays in the cache between its read, its CRC and its cast */
    HUGE_PAGE = 2 << 20,
    MOST_STEP_BYTES = 8 << 20,
    MOST_PARTS = 1024, /* in a step, and so in one preadv */
};

/* A row of Python's table. The source is a file, with offsets for addresses, unless `fd` is -1. */
typedef struct {
    int64_t fd;
    side source, target;
    int64_t nbytes, cast, summed;
} piece;

typedef struct {
    at_job job;
    const piece *pieces;
    const int64_t *spans;
    part *parts;
    int64_t *steps; /* the first part of each, and then the number of parts */
    int64_t step_count, part_count;
    atomic_int_fast64_t next_step;
    char *scratch[AT_MOST_SEATS];
} move;

static const at_span *span_of(const move *self, side where) {
    return (const at_span *)(self->spans + where.span);
}

/* False if the job has failed. */
static bool read_into(move *self, part *first, struct iovec *vector, int count, int64_t offset,
                      int64_t nbytes) {
    int64_t got = at_read_all((int)self->pieces[first->piece].fd, vector, count, offset);
    if (got == nbytes) {
        return true;
    }
    if (got >= 0) {
        int64_t skipped = 0;
        for (; count > 1 && skipped + first->nbytes <= got; first++) {
            skipped += first->nbytes;
        }
        first->outcome = CUT_SHORT;
    }
    at_fail(&self->job, got < 0 ? (int)-got : ENODATA);
    return false;
}

static bool is_plain_read(const piece *it) {
    return it->fd >= 0 && !it->target.span && !it->cast && !it->summed;
}

/* Read the parts that follow one another in a file with one call, and give the next part. */
static part *read_run(move *self, part *first, const part *end) {
    struct iovec vector[MOST_PARTS];
    const piece *head = self->pieces + first->piece;
    int64_t offset = head->source.start + first->start, nbytes = 0;
    part *next = first;
    for (; next < end; nbytes += next++->nbytes) {
        const piece *it = self->pieces + next->piece;
        bool follows = it->fd == head->fd && it->source.start + next->start == offset + nbytes;
        if (!follows || !is_plain_read(it)) {
            break;
        }
        void *target = at_pointer(it->target.base + it->target.start + next->start);
        vector[next - first] = (struct iovec){target, (size_t)next->nbytes};
    }
    read_into(self, first, vector, (int)(next - first), offset, nbytes);
    return next;
}

/* Take a part a block at a time: pack it, sum it, cast it, unpack it. Each is skipped if it can be,
   and the last that is not writes straight into the target. */
static void convert(move *self, part *own, char *scratch) {
    const piece *it = self->pieces + own->piece;
    const at_cast *cast = at_pointer(it->cast);
    int64_t wide = cast ? cast->source_bytes : 1, narrow = cast ? cast->target_bytes : 1;
    int64_t most = BLOCK_BYTES / at_max(wide, narrow) * wide;
    if (!cast && !it->summed && !it->target.span) {
        most = own->nbytes;
    }
    for (int64_t done = 0; done < own->nbytes; done += most) {
        int64_t nbytes = at_min(most, own->nbytes - done), count = nbytes / wide;
        int64_t from = it->source.start + own->start + done;
        int64_t to = it->target.start + (own->start + done) / wide * narrow;
        char *run = it->target.span ? NULL : at_pointer(it->target.base + to);
        char *packed = run && !cast ? run : scratch;
        if (it->fd >= 0) {
            if (!read_into(self, own, &(struct iovec){packed, (size_t)nbytes}, 1, from, nbytes)) {
                return;
            }
        } else if (it->source.span) {
            at_gather(packed, span_of(self, it->source), at_pointer(it->source.base), from, nbytes);
        } else if ((run && !cast) || it->summed) { /* the sum must be of the very bytes moved */
            memcpy(packed, at_pointer(it->source.base + from), (size_t)nbytes);
        } else {
            packed = at_pointer(it->source.base + from);
        }
        if (it->summed) {
            own->crc = at_crc((uint32_t)own->crc, packed, (size_t)nbytes);
        }
        if (cast) {
            char *values = run ? run : scratch + BLOCK_BYTES;
            own->outcome |= cast->convert(cast, values, packed, (size_t)count) ? SUSPECT : MOVED;
            packed = values;
        }
        if (!run) {
            at_scatter(packed, span_of(self, it->target), at_pointer(it->target.base), to,
                       count * narrow);
        }
    }
}

typedef struct {
    move *self;
    part *next, *end;
    char *scratch;
} turn;

static void take_parts(void *argument) {
    turn *now = argument;
    while (now->next < now->end && !now->self->job.error) {
        if (is_plain_read(now->self->pieces + now->next->piece)) {
            now->next = read_run(now->self, now->next, now->end);
        } else {
            convert(now->self, now->next++, now->scratch);
        }
    }
}

static at_next step(at_job *job, int seat) {
    move *self = (move *)job;
    int64_t number = self->next_step++;
    if (number >= self->step_count) {
        return AT_OVER;
    }
    turn now = {self, self->parts + self->steps[number], self->parts + self->steps[number + 1],
                NULL};
    bool plain = true;
    for (const part *each = now.next; plain && each < now.end; each++) {
        plain = is_plain_read(self->pieces + each->piece);
    }
    if (plain) {
        while (now.next < now.end && !job->error) {
            now.next = read_run(self, now.next, now.end);
        }
    } else {
        if (!self->scratch[seat]) {
            self->scratch[seat] = malloc((size_t)2 * BLOCK_BYTES);
        }
        now.scratch = self->scratch[seat];
        if (!now.scratch) {
            at_fail(job, ENOMEM);
        } else if (!at_guarded(take_parts, &now)) { /* the caller's memory may be a mapped file */
            at_fail(job, EFAULT);
        }
    }
    return number + 1 < self->step_count ? AT_MORE : AT_OVER;
}

static void release(at_job *job) {
    move *self = (move *)job;
    for (int seat = 0; seat < AT_MOST_SEATS; seat++) {
        free(self->scratch[seat]);
    }
    free(self->parts);
    free(self->steps);
}

/* How much of a piece to take from `start` on: `room`, or more so as to end with a value, and with
   a huge page of the target. Two lanes that fault in one page would each clear it. */
static int64_t cut(const piece *it, int64_t start, int64_t room) {
    const at_cast *cast = at_pointer(it->cast);
    int64_t wide = cast ? cast->source_bytes : 1, narrow = cast ? cast->target_bytes : 1;
    int64_t count = (room + wide - 1) / wide;
    int64_t end = it->target.base + it->target.start + (start / wide + count) * narrow;
    count += it->target.span ? 0 : (-end & (HUGE_PAGE - 1)) / narrow;
    return at_min(count * wide, it->nbytes - start);
}

/* The tables must last as long as the job. No piece is empty. */
AT_EXPORT at_job *at_move_new(const piece *pieces, int64_t count, const int64_t *spans,
                              int64_t width) {
    static const at_kind kind = {.step = step, .release = release};
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        total += pieces[i].nbytes;
    }
    int64_t step_bytes = at_max(HUGE_PAGE / 2, at_min(total / (8 * width), MOST_STEP_BYTES));
    int64_t full_steps = total / step_bytes + 1;
    move *self = at_job_new(sizeof *self, &kind, at_min(width, full_steps));
    if (!self) {
        return NULL;
    }
    self->pieces = pieces;
    self->spans = spans;
    self->parts = calloc((size_t)(count + full_steps), sizeof *self->parts);
    self->steps = calloc((size_t)(count + full_steps + 1), sizeof *self->steps);
    if (!self->parts || !self->steps) {
        release(&self->job);
        free(self);
        return NULL;
    }
    int64_t room = 0;
    for (int64_t i = 0; i < count; i++) {
        for (int64_t start = 0, nbytes = 0; start < pieces[i].nbytes; start += nbytes) {
            if (room <= 0 || self->part_count - self->steps[self->step_count - 1] == MOST_PARTS) {
                self->steps[self->step_count++] = self->part_count;
                room = step_bytes;
            }
            nbytes = cut(pieces + i, start, room);
            self->parts[self->part_count++] = (part){i, start, nbytes, 0, MOVED};
            room -= nbytes;
        }
    }
    self->steps[self->step_count] = self->part_count;
    return &self->job;
}

/* Once it is complete: the number of parts that were summed or not moved, which `at_move_parts`
   then gives. Call it once. */
AT_EXPORT int64_t at_move_report(move *self) {
    int64_t count = 0;
    for (const part *each = self->parts; each < self->parts + self->part_count; each++) {
        if (each->outcome != MOVED || self->pieces[each->piece].summed) {
            self->parts[count++] = *each;
        }
    }
    return count;
}

AT_EXPORT const part *at_move_parts(const move *self) { return self->parts; }
