/* The system calls that jobs make, in one table whose entries tests can replace.
   Each gives its result, or minus its errno. */
#ifndef AT_SYSTEM_H
#define AT_SYSTEM_H

#include "core.h"

#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

/* X(name, parameters, the real call) */
#define AT_SYSTEM_CALLS(X)                                                                         \
    X(preadv, (int fd, const struct iovec *parts, int count, int64_t offset),                      \
      preadv(fd, parts, count, offset))                                                            \
    X(pwritev, (int fd, const struct iovec *parts, int count, int64_t offset),                     \
      pwritev(fd, parts, count, offset))                                                           \
    X(readv, (int fd, const struct iovec *parts, int count), readv(fd, parts, count))              \
    X(fdatasync, (int fd), sync_data(fd))                                                          \
    X(flock, (int fd, int operation), flock(fd, operation))                                        \
    X(map, (int fd, size_t nbytes, int64_t offset),                                                \
      (intptr_t)mmap(NULL, nbytes, PROT_READ, MAP_SHARED, fd, offset))                             \
    X(stat, (const char *path, struct stat *status), stat(path, status))                           \
    X(fstat, (int fd, struct stat *status), fstat(fd, status))                                     \
    X(open, (const char *path, int flags), open(path, flags))                                      \
    X(close, (int fd), close(fd))

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define AT_ENTRY(name, parameters, call) int64_t(*_Atomic name) parameters;
extern struct at_system {
    AT_SYSTEM_CALLS(AT_ENTRY)
} at_system;
#undef AT_ENTRY

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static inline int64_t at_nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec);
}

/* The monotonic clock, in nanoseconds. */
static inline int64_t at_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return at_nanoseconds(time);
}

/* Fill `parts`, which it changes, from `offset` on. The count is short only at the file's end. */
int64_t at_read_all(int fd, struct iovec *parts, int count, int64_t offset);

/* Write all of `parts`, which it changes. */
int64_t at_write_all(int fd, struct iovec *parts, int count, int64_t offset);

#endif
