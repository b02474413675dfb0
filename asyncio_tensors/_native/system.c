#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

static int sync_data(int fd) {
#ifdef __APPLE__ /* its fsync stops at the drive's cache, but some file systems can do no more */
    return fcntl(fd, F_FULLFSYNC) < 0 ? fsync(fd) : 0;
#else
    return fdatasync(fd);
#endif
}

#define REAL(name, parameters, call)                                                               \
    static int64_t real_##name parameters {                                                        \
        int64_t result = (call);                                                                   \
        return result < 0 ? -errno : result;                                                       \
    }
AT_SYSTEM_CALLS(REAL)

#define ENTRY(name, parameters, call) .name = real_##name,
struct at_system at_system = {AT_SYSTEM_CALLS(ENTRY)};

typedef void (*any_function)(void);

/* For tests: put `function` in the table unless it is null, and give what was there. */
AT_EXPORT any_function at_system_swap(const char *wanted, any_function function) {
#define SWAP(name, parameters, call)                                                               \
    if (!strcmp(wanted, #name)) {                                                                  \
        __typeof__(&real_##name) old = at_system.name;                                             \
        at_system.name = function ? (__typeof__(old))function : old;                               \
        return (any_function)old;                                                                  \
    }
    AT_SYSTEM_CALLS(SWAP)
    return NULL;
}

static int64_t move_all(__typeof__(&real_preadv) call, int fd, struct iovec *parts, int count,
                        int64_t offset) {
    int64_t done = 0;
    for (size_t moved = 0;;) {
        for (; count && moved >= parts->iov_len; parts++, count--) {
            moved -= parts->iov_len;
        }
        if (!count) {
            return done;
        }
        parts->iov_base = (char *)parts->iov_base + moved;
        parts->iov_len -= moved;
        int64_t result = call(fd, parts, count, offset + done);
        if (result <= 0 && result != -EINTR) {
            return result ? result : done;
        }
        moved = (size_t)at_max(result, 0);
        done += (int64_t)moved;
    }
}

int64_t at_read_all(int fd, struct iovec *parts, int count, int64_t offset) {
    return move_all(at_system.preadv, fd, parts, count, offset);
}

int64_t at_write_all(int fd, struct iovec *parts, int count, int64_t offset) {
    int64_t nbytes = 0;
    for (int i = 0; i < count; i++) {
        nbytes += (int64_t)parts[i].iov_len;
    }
    int64_t done = move_all(at_system.pwritev, fd, parts, count, offset);
    return done < 0 || done == nbytes ? done : -EIO;
}
