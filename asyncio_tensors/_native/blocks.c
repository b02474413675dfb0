/* Blocks: whole pages for results and buffers, cut front to back from an arena of huge pages.
 *
 * A block that is given back joins a cache, merged with its neighbours. What leaves the cache is
 * unmapped, so a block that is kept holds on to no other, not even to its address space. The cache
 * never raises the peak: to cut fresh memory, it first gives as much back to the system. */
#include "blocks.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define HUGE_PAGE ((int64_t)2 << 20)
#define ARENA ((int64_t)64 << 20)
#define MOST_CACHED 1024
#define MOST_TAKEN 32768 /* each may come to be one of the 65,530 areas that Linux allows */

typedef struct {
    int64_t start, size;
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block cache[MOST_CACHED]; /* the oldest first */
static block fresh;              /* the rest of the arena */
static int cached, taken;
static int64_t cached_bytes;

static void enter(void) { pthread_mutex_lock(&lock); }
static void leave(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(enter, leave, leave); }

static void unmap(block gone) {
    /* This fails if the process may have no more areas. */
    if (gone.size && munmap(at_pointer(gone.start), (size_t)gone.size)) {
        madvise(at_pointer(gone.start), (size_t)gone.size, MADV_DONTNEED);
    }
}

static int64_t cut(block *from, int64_t size) {
    from->start += size;
    from->size -= size;
    return from->start - size;
}

/* Take the first bytes of a block in the cache, or all of them. */
static block uncache(int index, int64_t size) {
    block part = {cut(&cache[index], size), size};
    cached_bytes -= size;
    if (!cache[index].size) {
        memmove(&cache[index], &cache[index + 1], (size_t)(--cached - index) * sizeof(block));
    }
    return part;
}

static void shrink(int64_t most) {
    while (cached && (cached_bytes > most || cached == MOST_CACHED)) {
        unmap(uncache(0, cache[0].size));
    }
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

static bool map_arena(int64_t size) {
    int protection = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANON;
    void *memory = mmap(NULL, (size_t)(size + HUGE_PAGE), protection, flags, -1, 0);
    if (memory == MAP_FAILED) {
        return false;
    }
    int64_t start = (intptr_t)memory, skipped = -start & (HUGE_PAGE - 1);
    fresh = (block){start + skipped, size};
    unmap((block){start, skipped});
    unmap((block){fresh.start + size, HUGE_PAGE - skipped});
#ifdef MADV_HUGEPAGE
    madvise(at_pointer(fresh.start), (size_t)size, MADV_HUGEPAGE);
#endif
    return true;
}

static int64_t cut_fresh(int64_t size) {
    shrink(cached_bytes - size);
    if (fresh.size < size) {
        unmap(fresh);
        fresh.size = 0;
        /* Under a limit, what lay unused here would be lacking elsewhere. */
        bool roomy = !is_limited(RLIMIT_AS) && !is_limited(RLIMIT_DATA);
        int64_t least = size + (-size & (HUGE_PAGE - 1));
        if (!map_arena(roomy ? at_max(least, ARENA) : least)) {
            return 0;
        }
    }
    return cut(&fresh, size);
}

int64_t at_block_take(int64_t size) {
    enter();
    int best = -1;
    for (int i = 0; i < cached; i++) {
        if (cache[i].size >= size && (best < 0 || cache[i].size <= cache[best].size)) {
            best = i;
        }
    }
    int64_t start = 0;
    if (taken < MOST_TAKEN) {
        start = best < 0 ? cut_fresh(size) : uncache(best, size).start;
        taken += start != 0;
    }
    leave();
    return start;
}

static void give(int64_t start, int64_t size, int64_t most) {
    for (int i = cached - 1; i >= 0; i--) {
        if (cache[i].start == start + size || cache[i].start + cache[i].size == start) {
            start = at_min(start, cache[i].start);
            size += uncache(i, cache[i].size).size;
        }
    }
    if (size > most) {
        unmap((block){start + most, size - most});
        size = most;
    }
    cache[cached] = (block){start, size};
    cached += size > 0;
    cached_bytes += size;
    shrink(most);
}

void at_block_give(int64_t start, int64_t size, int64_t most) {
    enter();
    taken--;
    give(start, size, most);
    leave();
}

void at_block_give_end(int64_t start, int64_t size, int64_t most) {
    enter();
    if (size) {
        give(start, size, most);
    }
    leave();
}

/* Give all that is not taken back to the system. Returns how many bytes the cache held. */
AT_EXPORT int64_t at_blocks_trim(void) {
    enter();
    int64_t held = cached_bytes;
    shrink(0);
    unmap(fresh);
    fresh.size = 0;
    leave();
    return held;
}
