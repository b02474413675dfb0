/* What the core's files share. It includes no Python.h, and touches no Python object. */
#ifndef AT_CORE_H
#define AT_CORE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A function that the binding calls. */
#define AT_EXPORT __attribute__((visibility("default")))

static inline int64_t at_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t at_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* Python passes addresses in tables of integers. */
static inline void *at_pointer(int64_t address) {
    return (void *)(intptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#endif
