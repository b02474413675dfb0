#include "rowfiles.h"

#include "crc.h"
#include "guard.h"
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MOST_MAPPINGS = 1 << 14,  /* of the 65,530 that Linux allows a process */
    NEAR_BYTES = 2048,        /* ranges this small and this close cost less to read in one piece */
    BUFFER_BYTES = 64 << 10,  /* for such a piece */
    ADVICE_BYTES = 128 << 10, /* Linux ignores what a call asks for beyond the disk's read-ahead */
    CHUNK_BYTES = 4 << 20,    /* between two looks at whether the job was cancelled */
    SAMPLE_BYTES = 4096,
    LOOK_AHEAD = 8,
    LINE_BYTES = 64,
    PREFETCH_BYTES = 8 << 10,
};

/* A row of Python's table, which describes it. It has a path, a descriptor or an address. */
typedef struct {
    int64_t path, fd, address, size, growing, sampled, mtime, inode, ctime, start, sample;
} version;

typedef struct {
    _Atomic(char *) memory;
    atomic_bool tried;
    ino_t inode;
} mapping;

struct at_files {
    const version *versions;
    int64_t count;
    atomic_int users; /* its owner, until that closes it, and the steps that are running */
    atomic_bool cold;
    mapping mappings[];
};

static atomic_int mapped_count;

/* The table must last as long as the files. */
AT_EXPORT at_files *at_files_new(const version *versions, int64_t count) {
    at_files *files = calloc(1, sizeof *files + (size_t)count * sizeof *files->mappings);
    if (files) {
        files->versions = versions;
        files->count = count;
        files->users = 1;
        files->cold = true;
    }
    return files;
}

/* The offset from which a file is mapped. */
static int64_t first_page(const version *old) { return old->start & -sysconf(_SC_PAGESIZE); }

static size_t mapped_bytes(const version *old) { return (size_t)(old->size - first_page(old)); }

static void unmap(at_files *files) {
    for (int64_t i = 0; i < files->count; i++) {
        char *memory = atomic_exchange(&files->mappings[i].memory, NULL);
        if (memory) {
            munmap(memory, mapped_bytes(files->versions + i));
            mapped_count--;
        }
    }
}

bool at_files_enter(at_files *files) {
    int users = files->users;
    while (users && !atomic_compare_exchange_weak(&files->users, &users, users + 1)) {
    }
    return users;
}

void at_files_leave(at_files *files) {
    if (!--files->users) {
        unmap(files);
    }
}

AT_EXPORT void at_files_free(at_files *files) {
    unmap(files);
    free(files);
}

bool at_files_cold(const at_files *files) { return files->cold; }

void at_files_set_cold(at_files *files, bool cold) { files->cold = cold; }

static const version *version_of(const at_request *it) { return it->files->versions + it->file; }

static void fail(const at_request *it, int64_t error, at_change change, int64_t size) {
    if (at_fail(it->job, (int)error)) {
        *it->fault = (at_fault){it->file, change, size};
    }
}

/* Fail the job unless `status` fits the version. `result` is that of the call that filled it. */
static void check(const at_request *it, int64_t result, const struct stat *status) {
    const version *old = version_of(it);
    if (result < 0) {
        fail(it, -result, result == -ENOENT ? AT_GONE : AT_SAME, 0);
    } else if (!S_ISREG(status->st_mode)) {
        fail(it, ESTALE, AT_REPLACED, 0);
    } else if (status->st_size < old->size || (!old->growing && status->st_size > old->size)) {
        fail(it, ESTALE, AT_RESIZED, status->st_size);
    } else if (!old->growing && at_nanoseconds(status->st_mtim) != old->mtime) {
        fail(it, ESTALE, AT_MODIFIED, 0);
    }
}

static void read_exactly(const at_request *it, int fd, at_range range) {
    for (int64_t done = 0; done < range.nbytes && !it->job->error; done += CHUNK_BYTES) {
        int64_t nbytes = at_min(CHUNK_BYTES, range.nbytes - done), offset = range.offset + done;
        int64_t got =
            at_read_all(fd, &(struct iovec){range.target + done, (size_t)nbytes}, 1, offset);
        if (got < 0) {
            fail(it, -got, AT_SAME, 0);
        } else if (got < nbytes) {
            struct stat status;
            bool known = !at_system.fstat(fd, &status);
            fail(it, ESTALE, AT_RESIZED, known ? at_min(status.st_size, offset + got) : offset);
        }
    }
}

static void check_sample(const at_request *it, int fd) {
    const version *old = version_of(it);
    char ends[2 * SAMPLE_BYTES];
    int64_t nbytes = at_min(old->size - old->start, SAMPLE_BYTES);
    read_exactly(it, fd, (at_range){old->start, nbytes, ends});
    read_exactly(it, fd, (at_range){old->size - nbytes, nbytes, ends + nbytes});
    if (!it->job->error && at_crc(0, ends, 2 * (size_t)nbytes) != old->sample) {
        fail(it, ESTALE, AT_DIFFERENT, 0);
    }
}

/* A descriptor for `close_file`, which is of the right version unless the job has failed. */
static int open_file(const at_request *it, ino_t *inode) {
    const version *old = version_of(it);
    if (!old->path) {
        return (int)old->fd;
    }
    int64_t fd = -EINTR;
    while (fd == -EINTR) {
        fd = at_system.open(at_pointer(old->path), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    }
    struct stat status = {0};
    check(it, fd < 0 ? fd : at_system.fstat((int)fd, &status), &status);
    bool same =
        (int64_t)status.st_ino == old->inode && at_nanoseconds(status.st_ctim) == old->ctime;
    if (old->growing && !old->sampled && (int64_t)status.st_ino != old->inode) {
        fail(it, ESTALE, AT_REPLACED, 0);
    }
    if (old->sampled && (old->growing || !same)) {
        check_sample(it, (int)fd);
    }
    *inode = status.st_ino;
    return (int)fd;
}

static void close_file(const at_request *it, int fd) {
    if (version_of(it)->path && fd >= 0) {
        at_system.close(fd);
    }
}

/* The address of the file's offset 0, if it has one. One step tries, and the others do not wait. */
static char *memory_of(const at_request *it) {
    const version *old = version_of(it);
    mapping *own = it->files->mappings + it->file;
    if (old->address || !it->may_map) {
        return at_pointer(old->address);
    }
    if (!own->tried && mapped_count < MOST_MAPPINGS && !atomic_exchange(&own->tried, true)) {
        int fd = open_file(it, &own->inode);
        int64_t address =
            it->job->error ? -1 : at_system.map(fd, mapped_bytes(old), first_page(old));
        if (address >= 0) {
            mapped_count++;
            own->memory = at_pointer(address);
        }
        own->tried = address >= 0 || !it->job->error;
        close_file(it, fd);
    }
    char *memory = own->memory;
    return memory ? at_pointer((intptr_t)memory - first_page(old)) : NULL;
}

/* The ranges from `first` on that are worth taking as one: gives the next, and their `*stop`. */
static const at_range *neighbours(const at_range *first, const at_range *end, int64_t *stop) {
    const at_range *next = first + 1;
    *stop = first->offset + first->nbytes;
    for (; next < end && first->nbytes <= NEAR_BYTES && next->nbytes <= NEAR_BYTES; next++) {
        int64_t reach = next->offset + next->nbytes;
        if (next->offset > *stop + NEAR_BYTES || reach > first->offset + BUFFER_BYTES) {
            break;
        }
        *stop = at_max(*stop, reach);
    }
    return next;
}

void at_files_prefetch(const at_request *it) {
#ifdef __linux__
    if (version_of(it)->address) {
        return;
    }
    ino_t inode;
    char *memory = memory_of(it);
    int fd = memory ? -1 : open_file(it, &inode);
    int64_t page = sysconf(_SC_PAGESIZE), done = 0, stop;
    for (const at_range *range = it->first; range < it->end;) {
        int64_t start = at_max(done, range->offset / page * page);
        range = neighbours(range, it->end, &stop);
        for (; start < stop && !it->job->error; start = done) {
            done = at_min(start + ADVICE_BYTES, (stop + page - 1) / page * page);
            if (memory) {
                madvise(memory + start, (size_t)(done - start), MADV_WILLNEED);
            } else {
                posix_fadvise(fd, start, done - start, POSIX_FADV_WILLNEED);
            }
        }
    }
    close_file(it, fd);
#else
    (void)it;
#endif
}

typedef struct {
    const at_request *request;
    const char *memory;
    int fd;
} source;

/* The processor prefetches within a page, and only once it has missed there. So while a range of
   about a page is copied, the next is fetched; and the first line of a later one in any case. */
static void copy_ranges(void *argument) {
    const source *from = argument;
    const at_request *it = from->request;
    for (const at_range *range = it->first; range < it->end; range++) {
        const char *bytes = from->memory + range->offset;
        char *target = range->target;
        int64_t done = 0, nbytes = range->nbytes;
        if (it->end - range > LOOK_AHEAD) {
            __builtin_prefetch(from->memory + range[LOOK_AHEAD].offset);
        }
        if (range + 1 < it->end && nbytes <= PREFETCH_BYTES) {
            const char *next = from->memory + range[1].offset;
            int64_t both = at_min(nbytes, range[1].nbytes);
            for (; done + LINE_BYTES <= both; done += LINE_BYTES) {
                __builtin_prefetch(next + done);
                memcpy(target + done, bytes + done, LINE_BYTES);
            }
        }
        for (; done < nbytes && !it->job->error; done += CHUNK_BYTES) {
            memcpy(target + done, bytes + done, (size_t)at_min(CHUNK_BYTES, nbytes - done));
        }
    }
}

static void read_ranges(void *argument) {
    const source *from = argument;
    const at_request *it = from->request;
    char buffer[BUFFER_BYTES];
    for (const at_range *range = it->first, *next; range < it->end; range = next) {
        int64_t start = range->offset, stop;
        next = neighbours(range, it->end, &stop);
        bool alone = next == range + 1;
        read_exactly(it, from->fd, alone ? *range : (at_range){start, stop - start, buffer});
        for (; !alone && range < next && !it->job->error; range++) {
            /* NOLINTNEXTLINE(clang-analyzer-unix.cstring.UninitializedRead): it has been read */
            memcpy(range->target, buffer + (range->offset - start), (size_t)range->nbytes);
        }
    }
}

static void check_mapped(const at_request *it) {
    const version *old = version_of(it);
    struct stat status;
    int64_t result = at_system.stat(at_pointer(old->path), &status);
    if (result == -ENOENT && old->growing) {
        return; /* retention has removed a log's shard, and the mapping still has its rows */
    }
    if (!result && status.st_ino != it->files->mappings[it->file].inode) {
        fail(it, ESTALE, AT_REPLACED, 0);
    }
    check(it, result, &status);
}

void at_files_read(const at_request *it) {
    const version *old = version_of(it);
    source from = {it, memory_of(it), -1};
    if (from.memory && at_guarded(copy_ranges, &from)) {
        if (old->path) {
            check_mapped(it);
        }
    } else if (old->address) {
        fail(it, EFAULT, AT_SAME, 0);
    } else { /* after a fault too: a read finds out what is wrong */
        ino_t inode;
        from.fd = open_file(it, &inode);
        if (!at_guarded(read_ranges, &from)) { /* the target may be a mapped file as well */
            fail(it, EFAULT, AT_SAME, 0);
        }
        if (old->path && !it->job->error) {
            struct stat status;
            check(it, at_system.fstat(from.fd, &status), &status);
        }
        close_file(it, from.fd);
    }
}
