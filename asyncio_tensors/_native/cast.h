/* Casts between dtypes, equal to NumPy's `astype` bit for bit. */
#ifndef AT_CAST_H
#define AT_CAST_H

#include "core.h"

typedef struct at_cast at_cast;
struct at_cast {
    /* Convert `count` packed values, which need not be aligned. True if any is suspect: it may be
       outside the target's range, and Python must decide about it. */
    bool (*convert)(const at_cast *cast, void *target, const void *source, size_t count);
    int64_t target_bytes, source_bytes; /* of one value */
};

#endif
