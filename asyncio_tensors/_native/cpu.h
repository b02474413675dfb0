/* The optional instructions that this processor has. */
#ifndef AT_CPU_H
#define AT_CPU_H

#include "core.h"

enum {
    AT_VECTORS = 1,  /* AVX2 with F16C, or NEON */
    AT_CRC = 2,      /* PCLMULQDQ, or ARM's CRC32 */
    AT_WIDE_CRC = 4, /* VPCLMULQDQ with AVX2 */
};

/* Tests clear bits of it, to reach the loops of other processors. */
AT_EXPORT extern atomic_uint at_cpu;

static inline bool at_cpu_has(unsigned features) {
    return (atomic_load_explicit(&at_cpu, memory_order_relaxed) & features) == features;
}

#endif
