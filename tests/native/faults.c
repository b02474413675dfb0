/* One fault for each sanitizer, to show that it is at work. */
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

#define EXPORT __attribute__((visibility("default")))

static volatile int shared = INT_MAX;
static atomic_int turn;

/* `values` is a buffer of Python's. */
EXPORT void fault_address(volatile char *values) { values[64] = 1; }

EXPORT void fault_undefined(void) { shared = shared + 1; }

static void *race(void *unused) {
    shared = 0;
    atomic_store_explicit(&turn, 1, memory_order_relaxed);
    return unused;
}

EXPORT void fault_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, race, NULL);
    while (!atomic_load_explicit(&turn, memory_order_relaxed)) {
    }
    shared = 1;
    pthread_join(thread, NULL);
}
