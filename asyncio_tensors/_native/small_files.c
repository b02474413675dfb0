/* Opens, reads and closes many small files. One that fails is skipped, and the rest go on. */
#include "job.h"
#include "system.h"

#include <fcntl.h>
#include <string.h>

enum {
    ALIGNMENT = 64,
    HEAD_BYTES = 1 << 10,
    WHOLE_BYTES = 32 << 10,
    FILE_BYTES = 4 << 20,
    STEP_FILES = 16,
    STEP_BYTES = 2 << 20,
};

/* The first `length` bytes of a file go to offset `at` of the job's buffer; 0 if it was skipped.
   With an address in `rest`, the caller sets `size` and `length`, and the other bytes go there. */
typedef struct {
    int64_t at, length, size, rest;
} row;

typedef struct {
    at_job job;
    const char *path; /* the next; each ends with a zero */
    row *next, *end;
    char *buffer;
    int64_t used, capacity;
} files_job;

typedef struct {
    row *row;
    int fd;
    struct stat status;
} open_file;

static bool same_version(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           at_nanoseconds(a->st_mtim) == at_nanoseconds(b->st_mtim);
}

static int64_t wanted_bytes(const row *row) { return row->rest ? row->size : row->length; }

/* Open the next file and give it room, unless it is to be skipped. */
static bool open_next(files_job *job, open_file *file) {
    const char *path = job->path;
    job->path += strlen(path) + 1;
    row *row = file->row = job->next++;
    /* To open and close a FIFO would cut off its writer, so it looks first. */
    bool suits = *path && !at_system.stat(path, &file->status) && S_ISREG(file->status.st_mode) &&
                 file->status.st_size <= FILE_BYTES &&
                 (!row->rest || file->status.st_size == row->size);
    file->fd = suits ? (int)at_system.open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (file->fd < 0) {
        row->length = 0;
        return false;
    }
    if (!row->rest) {
        int64_t room = job->capacity - job->used - (job->end - job->next) * HEAD_BYTES;
        row->size = file->status.st_size;
        row->length = row->size <= at_min(room, WHOLE_BYTES) ? row->size : HEAD_BYTES;
    }
    row->at = job->used;
    job->used += (row->length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return true;
}

static bool read_file(const files_job *job, const open_file *file) {
    const row *row = file->row;
    int64_t wanted = wanted_bytes(row);
    struct iovec parts[] = {{job->buffer + row->at, (size_t)row->length},
                            {at_pointer(row->rest), (size_t)(wanted - row->length)}};
    struct stat now;
    return at_read_all(file->fd, parts, row->rest ? 2 : 1, 0) == wanted &&
           !at_system.fstat(file->fd, &now) && same_version(&file->status, &now);
}

static at_next step(at_job *base, int seat) {
    (void)seat;
    files_job *job = (files_job *)base;
    open_file files[STEP_FILES];
    int count = 0;
    row *last = job->next + at_min(STEP_FILES, job->end - job->next);
    for (int64_t nbytes = 0; job->next < last && nbytes < STEP_BYTES && !base->error;) {
        if (open_next(job, &files[count])) {
            int64_t wanted = wanted_bytes(files[count].row);
#ifdef POSIX_FADV_WILLNEED
            if (count) { /* the disk fetches it while those before it are waited for */
                posix_fadvise(files[count].fd, 0, wanted, POSIX_FADV_WILLNEED);
            }
#endif
            nbytes += wanted;
            count++;
        }
    }
    for (int i = 0; i < count; i++) {
        if (base->error || !read_file(job, &files[i])) {
            files[i].row->length = 0;
        }
        at_system.close(files[i].fd);
    }
    return job->next < job->end ? AT_MORE : AT_OVER;
}

/* `capacity` is a multiple of ALIGNMENT, with at least HEAD_BYTES for each file. */
AT_EXPORT at_job *at_small_files_new(const char *paths, row *rows, int64_t count, char *buffer,
                                     int64_t capacity) {
    static const at_kind kind = {.step = step};
    files_job *job = at_job_new(sizeof *job, &kind, 1);
    if (job) {
        job->path = paths;
        job->next = rows;
        job->end = rows + count;
        job->buffer = buffer;
        job->capacity = capacity;
    }
    return (at_job *)job;
}
