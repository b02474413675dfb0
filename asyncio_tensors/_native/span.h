/* Strided memory, as a sequence of bytes in C order. */
#ifndef AT_SPAN_H
#define AT_SPAN_H

#include "core.h"

typedef struct {
    int64_t size, stride;
} at_axis;

typedef struct {
    int64_t rank;
    at_axis axes[]; /* none has a size of 0 */
} at_span;

/* Copy `nbytes` of the span at `base`, from byte `start` on, to `packed`; or the other way. */
void at_gather(char *packed, const at_span *span, char *base, int64_t start, int64_t nbytes);
void at_scatter(char *packed, const at_span *span, char *base, int64_t start, int64_t nbytes);

#endif
