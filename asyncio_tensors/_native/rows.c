/* A gather copies rows, by their numbers, from the segments of many files. Each step takes a run of
   the result's places, sorts their rows, and so visits each segment once and from front to back. */
#include "rowfiles.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

enum {
    ROUNDS = 8,
    DIGIT_BITS = 11,
    STEP_ROWS = 1 << 15,
    STEP_BYTES = 8 << 20,
    LANE_BYTES = 512 << 10, /* the least that is worth a lane of its own */
};

/* These three are rows of Python's tables, which describes them. */
typedef struct {
    int64_t count, size, starts, rows, side, keys, ids, chosen;
} order;

typedef struct {
    int64_t start, stop, file, offset, stride;
} segment;

typedef struct {
    int64_t width, segments, segment_count, blocks, block_rows, bounds;
} column;

typedef struct {
    int64_t row, place;
} pick;

typedef struct {
    at_job job;
    at_files *files;
    const order *order;
    const column *columns;
    int64_t column_count, step_rows;
    bool may_map;
    atomic_int_fast64_t next_place;
    at_fault fault;
} gather;

/* The Feistel network of the manual. Its grid has more cells than there are rows. */
static int64_t shuffled(const order *by, int64_t cell) {
    const int64_t *keys = at_pointer(by->keys), side = by->side;
    do {
        int64_t left = cell / side, right = cell % side;
        for (int round = 0; round < ROUNDS; round++) {
            int64_t sum = left + keys[round * side + right];
            left = right;
            right = sum < side ? sum : sum - side;
        }
        cell = left * side + right;
    } while (cell >= by->rows);
    return cell;
}

static void choose(const order *by, int64_t first, int64_t count, pick *picks) {
    const int64_t *starts = at_pointer(by->starts), *ids = at_pointer(by->ids);
    int64_t *chosen = at_pointer(by->chosen), batch = first / by->size, within = first % by->size;
    for (int64_t i = 0; i < count; i++, within++) {
        if (within == by->size) {
            batch++;
            within = 0;
        }
        int64_t row = by->keys ? shuffled(by, starts[batch] + within) : starts[batch] + within;
        picks[i] = (pick){ids ? ids[row] : row, first + i};
        if (chosen) {
            chosen[first + i] = picks[i].row;
        }
    }
}

/* A radix sort by row. The result is in one of the two arrays. */
static const pick *sort(pick *picks, pick *spare, int64_t count) {
    int64_t bits = picks->row, mask = (1 << DIGIT_BITS) - 1;
    bool falls = false;
    for (int64_t i = 1; i < count; i++) {
        bits |= picks[i].row;
        falls |= picks[i].row < picks[i - 1].row;
    }
    for (int shift = 0; falls && shift < 63 && bits >> shift; shift += DIGIT_BITS) {
        uint32_t places[(1 << DIGIT_BITS) + 1] = {0};
        for (int64_t i = 0; i < count; i++) {
            places[(picks[i].row >> shift & mask) + 1]++;
        }
        for (int64_t digit = 0; digit < mask; digit++) {
            places[digit + 1] += places[digit];
        }
        for (int64_t i = 0; i < count; i++) {
            spare[places[picks[i].row >> shift & mask]++] = picks[i];
        }
        pick *sorted = spare;
        spare = picks;
        picks = sorted;
    }
    return picks;
}

/* The first segment that stops after `row`, or `end`. */
static const segment *find(const segment *first, const segment *end, int64_t row) {
    while (first < end && first->stop <= row) {
        const segment *middle = first + (end - first) / 2;
        if (middle->stop <= row) {
            first = middle + 1;
        } else {
            first++;
            end = middle;
        }
    }
    return first;
}

static at_range range_of(const column *of, const segment *in, pick one) {
    const int64_t *blocks = at_pointer(of->blocks), *bounds = at_pointer(of->bounds);
    int64_t offset = in->offset + (one.row - in->start) * in->stride;
    int64_t block = one.place / of->block_rows, within = one.place % of->block_rows, count = 1;
    if (bounds) {
        count = bounds[one.place + 1] - bounds[one.place];
        within = bounds[one.place] - bounds[one.place - within];
    }
    return (at_range){offset, count * of->width, at_pointer(blocks[block] + within * of->width)};
}

/* Hand `serve` the ranges of each segment in turn. Rows that are in none are left to Python. */
static void visit(gather *self, const column *of, const pick *next, const pick *end,
                  at_range *ranges, void (*serve)(const at_request *request)) {
    const segment *in = at_pointer(of->segments), *last = in + of->segment_count;
    while (next < end && !self->job.error && (in = find(in, last, next->row)) < last) {
        at_range *top = ranges;
        for (; next < end && next->row < in->stop; next++) {
            at_range range = next->row < in->start ? (at_range){0} : range_of(of, in, *next);
            if (top > ranges && top[-1].offset + top[-1].nbytes == range.offset &&
                top[-1].target + top[-1].nbytes == range.target) {
                top[-1].nbytes += range.nbytes;
            } else if (range.nbytes) {
                *top++ = range;
            }
        }
        if (top > ranges) {
            serve(&(at_request){&self->job, self->files, in->file, self->may_map, ranges, top,
                                &self->fault});
        }
    }
}

/* How often this thread has gone to a disk, where the system tells. */
static int64_t disk_reads(void) {
    struct rusage usage = {0};
#ifdef RUSAGE_THREAD
    getrusage(RUSAGE_THREAD, &usage);
#endif
    return usage.ru_inblock + usage.ru_majflt;
}

/* Prefetching lets the disk work on all the rows at once. If they are in the page cache, it takes
   longer than copying them, so it is done only after a step that needed the disk. */
static void copy(gather *self, const pick *picks, int64_t count, at_range *ranges) {
    int64_t before = disk_reads();
    bool cold = at_files_cold(self->files);
    for (int64_t i = 0; cold && i < self->column_count; i++) {
        visit(self, self->columns + i, picks, picks + count, ranges, at_files_prefetch);
    }
    for (int64_t i = 0; i < self->column_count; i++) {
        visit(self, self->columns + i, picks, picks + count, ranges, at_files_read);
    }
    at_files_set_cold(self->files, disk_reads() > before);
}

static at_next step(at_job *job, int seat) {
    (void)seat;
    gather *self = (gather *)job;
    int64_t first = atomic_fetch_add(&self->next_place, self->step_rows);
    int64_t count = at_min(self->step_rows, self->order->count - first);
    if (count <= 0) {
        return AT_OVER;
    }
    pick *picks = malloc((size_t)count * (2 * sizeof(pick) + sizeof(at_range)));
    if (!picks) {
        at_fail(job, ENOMEM);
    } else if (!at_files_enter(self->files)) {
        at_fail(job, EBADF);
    } else {
        choose(self->order, first, count, picks);
        copy(self, sort(picks, picks + count, count), count, (at_range *)(picks + 2 * count));
        at_files_leave(self->files);
    }
    free(picks);
    return first + count < self->order->count ? AT_MORE : AT_OVER;
}

/* The tables must last as long as the job, which moves about `nbytes`. */
AT_EXPORT at_job *at_gather_new(at_files *files, const order *by, const column *columns,
                                int64_t column_count, int64_t nbytes, bool may_map, int64_t width) {
    static const at_kind kind = {.step = step};
    gather *self = at_job_new(sizeof *self, &kind, at_min(width, nbytes / LANE_BYTES));
    if (!self) {
        return NULL;
    }
    self->files = files;
    self->order = by;
    self->columns = columns;
    self->column_count = column_count;
    self->may_map = may_map;
    int64_t steps = at_max(self->job.width, nbytes / STEP_BYTES);
    self->step_rows = at_max(1, at_min((by->count + steps - 1) / steps, STEP_ROWS));
    self->fault.file = -1;
    return &self->job;
}

AT_EXPORT const at_fault *at_gather_fault(const gather *self) { return &self->fault; }
