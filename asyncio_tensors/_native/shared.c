/* Shared memory: a memfd that two processes map. Its first page holds a word of state, and the
   values follow. Each process also maps the values a second time, copy-on-write, and never touches
   that twin: moving it over the first makes them private, with no descriptor and no copy. */
#include "core.h"

#ifdef __linux__

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { TMPFS = 0x01021994, KEEP_OLD = 4 /* MREMAP_DONTUNMAP, from Linux 5.13 on */ };

/* Python's table. `aside` is where the values were before `at_shared_set_aside`. */
typedef struct {
    atomic_int *state;
    char *values;
    size_t nbytes;
    char *twin, *aside;
} shared;

/* Its holders keep their thread attached to Python, so `os.fork` never finds it locked. */
static pthread_mutex_t remapping = PTHREAD_MUTEX_INITIALIZER;

static size_t page(void) { return (size_t)getpagesize(); }

static int map(shared *self, int fd, size_t nbytes, int flags) {
    int access = PROT_READ | PROT_WRITE;
    char *twin = mmap(NULL, nbytes, access, MAP_PRIVATE | MAP_NORESERVE, fd, (off_t)page());
    if (twin == MAP_FAILED) {
        return errno;
    }
    char *whole = mmap(NULL, page() + nbytes, access, MAP_SHARED | flags, fd, 0);
    if (whole == MAP_FAILED) {
        int error = errno;
        munmap(twin, nbytes);
        return error;
    }
    *self = (shared){(atomic_int *)whole, whole + page(), nbytes, twin, NULL};
    return 0;
}

/* Make room for whole pages of values. All are allocated now, since a later failure would be a
   SIGBUS. Gives the descriptor, or a negative errno. */
AT_EXPORT int at_shared_create(shared *self, size_t nbytes) {
    int fd = memfd_create("asyncio_tensors", MFD_CLOEXEC | MFD_ALLOW_SEALING), failed = 0;
    if (fd < 0) {
        return -errno;
    }
    do {
        failed = fallocate(fd, 0, 0, (off_t)(page() + nbytes));
    } while (failed && errno == EINTR);
    failed = failed || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
    int error = failed ? errno : map(self, fd, nbytes, MAP_POPULATE);
    if (error) {
        close(fd);
    }
    return error ? -error : fd;
}

/* Map a peer's, and give 0 or an errno. It is EINVAL unless no access could ever fault: the file
   cannot shrink, and is not of huge pages, which may run out. */
AT_EXPORT int at_shared_open(shared *self, int fd, size_t most) {
    struct statfs system;
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &system) || fstat(fd, &status)) {
        return EINVAL;
    }
    size_t size = (size_t)status.st_size;
    if (system.f_type != TMPFS || size % page() || size <= page() || size - page() > most) {
        return EINVAL;
    }
    return map(self, fd, size - page(), 0);
}

/* The peer sees the new state only after all that this thread has done to the values. */
AT_EXPORT void at_shared_mark(shared *self, int state) {
    if (self->state) {
        *self->state = state;
    }
}

/* From now on, this process's writes to the values are its own. */
AT_EXPORT void at_shared_make_private(shared *self) {
    pthread_mutex_lock(&remapping);
    size_t size = self->nbytes;
    if (self->twin &&
        mremap(self->twin, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, self->values) != MAP_FAILED) {
        self->twin = NULL;
    }
    pthread_mutex_unlock(&remapping);
}

/* Make the present address of the values private, and go on sharing them at another. Their page
   tables move with them, so they need no faults there. False if that is not possible. */
AT_EXPORT bool at_shared_set_aside(shared *self) {
    pthread_mutex_lock(&remapping);
    size_t size = self->nbytes;
    int how = MREMAP_MAYMOVE | KEEP_OLD;
    char *moved = self->twin ? mremap(self->values, size, size, how, NULL) : MAP_FAILED;
    if (moved != MAP_FAILED) {
        self->aside = self->values;
        self->values = moved;
        moved = mremap(self->twin, size, size, how | MREMAP_FIXED, self->aside);
    }
    pthread_mutex_unlock(&remapping);
    return moved != MAP_FAILED;
}

AT_EXPORT void at_shared_unmap(void *address, size_t nbytes) {
    if (address) {
        munmap(address, nbytes);
    }
}

AT_EXPORT void at_shared_close(shared *self) {
    at_shared_unmap(self->aside, self->nbytes);
    at_shared_unmap(self->twin, self->nbytes);
    at_shared_unmap(self->values, self->nbytes);
    at_shared_unmap((void *)self->state, page());
    *self = (shared){0};
}

#endif
