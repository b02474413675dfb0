/* A write takes buffers, end to end, to a range of a file, with a CRC-32 of each. */
#include "crc.h"
#include "guard.h"
#include "job.h"
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* Steps end at multiples of these, since the page cache fills faster, in huge pages, if no write
   ends inside one. A summed step is copied first, and should stay in the processor's cache. */
enum { STEP_BYTES = 8 << 20, SUMMED_STEP_BYTES = 2 << 20, BLOCK_BYTES = 128 << 10 };
enum { MOST_PARTS = 1024, MOST_WRITERS = 2 };

/* A row of Python's table. `offset` is in the file, and `crc` is filled in. */
typedef struct {
    int64_t address, nbytes, offset, crc;
} buffer;

typedef struct {
    at_job job;
    buffer *buffers;
    int64_t count, start, end, step_bytes;
    int fd;
    bool hasten;
    atomic_int_fast64_t next_step;
    uint32_t *sums; /* null, or that of each buffer within each step, at the sum of their numbers */
    char *copies[MOST_WRITERS];
} writing;

typedef struct {
    writing *self;
    int64_t number, start, end;
    char *copy;
} turn;

static int64_t step_of(const writing *self, int64_t offset) {
    return offset / self->step_bytes - self->start / self->step_bytes;
}

static const buffer *buffer_at(const writing *self, int64_t offset) {
    int64_t low = 0, high = self->count - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (self->buffers[middle].offset <= offset) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return self->buffers + low;
}

/* The sums must be of the very bytes that are written, even if the caller changes them. */
static void copy_and_sum(void *argument) {
    const turn *now = argument;
    const buffer *it = buffer_at(now->self, now->start);
    for (int64_t at = now->start, nbytes = 0; at < now->end; at += nbytes) {
        it += at == it->offset + it->nbytes;
        nbytes = at_min(BLOCK_BYTES, at_min(now->end, it->offset + it->nbytes) - at);
        char *copy = now->copy + (at - now->start);
        uint32_t *sum = now->self->sums + (it - now->self->buffers) + now->number;
        memcpy(copy, at_pointer(it->address + at - it->offset), (size_t)nbytes);
        *sum = at_crc(*sum, copy, (size_t)nbytes);
    }
}

static int64_t write_summed(turn *now, char **copy) {
    writing *self = now->self;
    if (!*copy) {
        *copy = malloc((size_t)at_min(self->step_bytes, self->end - self->start));
    }
    now->copy = *copy;
    if (!now->copy || !at_guarded(copy_and_sum, now)) {
        return now->copy ? -EFAULT : -ENOMEM;
    }
    struct iovec all = {now->copy, (size_t)(now->end - now->start)};
    return at_write_all(self->fd, &all, 1, now->start);
}

static int64_t write_in_place(const turn *now) {
    struct iovec parts[MOST_PARTS];
    const buffer *it = buffer_at(now->self, now->start);
    int64_t result = 0;
    for (int64_t at = now->start; at < now->end && result >= 0;) {
        int64_t first = at;
        int count = 0;
        for (; count < MOST_PARTS && at < now->end; it++) {
            int64_t nbytes = at_min(now->end, it->offset + it->nbytes) - at;
            parts[count++] =
                (struct iovec){at_pointer(it->address + at - it->offset), (size_t)nbytes};
            at += nbytes;
        }
        result = at_write_all(now->self->fd, parts, count, first);
    }
    return result;
}

static at_next step(at_job *job, int seat) {
    writing *self = (writing *)job;
    int64_t number = self->next_step++;
    int64_t edge = (self->start / self->step_bytes + number) * self->step_bytes;
    turn now = {self, number, at_max(edge, self->start), at_min(edge + self->step_bytes, self->end),
                NULL};
    if (now.start >= now.end) {
        return AT_OVER;
    }
    int64_t result = self->sums ? write_summed(&now, self->copies + seat) : write_in_place(&now);
    if (result < 0) {
        at_fail(job, (int)-result);
    }
#ifdef POSIX_FADV_DONTNEED
    if (self->hasten) {
        posix_fadvise(self->fd, now.start, now.end - now.start, POSIX_FADV_DONTNEED);
    }
#endif
    return now.end < self->end ? AT_MORE : AT_OVER;
}

/* Once it is complete: fill in the table's sums. */
AT_EXPORT void at_write_sums(writing *self) {
    for (int64_t i = 0; self->sums && i < self->count; i++) {
        buffer *it = self->buffers + i;
        it->crc = 0;
        for (int64_t at = it->offset, nbytes = 0; at < it->offset + it->nbytes; at += nbytes) {
            nbytes = at_min(self->step_bytes - at % self->step_bytes, it->offset + it->nbytes - at);
            uint32_t sum = self->sums[i + step_of(self, at)];
            it->crc = at_crc_join((uint32_t)it->crc, sum, (uint64_t)nbytes);
        }
    }
}

static void release(at_job *job) {
    writing *self = (writing *)job;
    for (int seat = 0; seat < MOST_WRITERS; seat++) {
        free(self->copies[seat]);
    }
    free(self->sums);
}

/* The table must last as long as the job. It has a row at least, and none is empty.
   With `hasten`, the disk begins on each step at once. With `any_order`, a kill may leave holes,
   and one lane sums while another writes. */
AT_EXPORT at_job *at_write_new(int fd, buffer *buffers, int64_t count, bool summed, bool hasten,
                               bool any_order) {
    static const at_kind kind = {.step = step, .release = release};
    writing *self = at_job_new(sizeof *self, &kind, summed && any_order ? MOST_WRITERS : 1);
    if (!self) {
        return NULL;
    }
    self->fd = fd;
    self->buffers = buffers;
    self->count = count;
    self->hasten = hasten;
    self->start = buffers[0].offset;
    self->end = buffers[count - 1].offset + buffers[count - 1].nbytes;
    self->step_bytes = summed ? SUMMED_STEP_BYTES : STEP_BYTES;
    if (summed) {
        self->sums = calloc((size_t)(count + step_of(self, self->end)), sizeof *self->sums);
        if (!self->sums) {
            free(self);
            return NULL;
        }
    }
    return &self->job;
}
