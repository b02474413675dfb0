#include "span.h"

#include <stdlib.h>
#include <string.h>

/* Items of one row that are copied before the next's, so that a transpose reuses cache lines. */
enum { TILE = 32 };

#define INLINE static inline __attribute__((always_inline))

/* `count` items of `width` bytes, which are in reverse order on the strided side if `reversed`. */
INLINE void copy_items(char *packed, char *strided, int64_t count, int64_t stride, int64_t width,
                       bool reversed, bool scatter) {
    for (int64_t i = 0; i < count; i++) {
        char *here = packed + i * width;
        char *there = strided + i * stride - (reversed ? width - 1 : 0);
        char *restrict to = scatter ? there : here;
        const char *restrict from = scatter ? here : there;
        if (!reversed) {
            memcpy(to, from, (size_t)width);
        } else if (width == 2 || width == 4 || width == 8) {
            uint64_t value = 0;
            memcpy(&value, from, (size_t)width);
            value = __builtin_bswap64(value) >> (64 - 8 * width);
            memcpy(to, &value, (size_t)width);
        } else {
            for (int64_t byte = 0; byte < width; byte++) {
                to[byte] = from[width - 1 - byte];
            }
        }
    }
}
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the core is for little-endian CPUs");

/* A constant width makes each item one load and one store. */
INLINE void copy_row(char *packed, char *strided, int64_t count, int64_t stride, at_axis item,
                     bool scatter) {
#define CASE(width)                                                                                \
    case width:                                                                                    \
        copy_items(packed, strided, count, stride, width, false, scatter);                         \
        break;                                                                                     \
    case -(width):                                                                                 \
        copy_items(packed, strided, count, stride, width, true, scatter);                          \
        break;
    switch (item.size * item.stride) {
        CASE(1)
        CASE(2)
        CASE(4)
        CASE(8)
        CASE(16)
    default:
        copy_items(packed, strided, count, stride, item.size, item.stride < 0, scatter);
    }
#undef CASE
}

/* Each turn copies as much as it can of the last three axes: some rows, items or bytes. */
INLINE void walk(char *packed, const at_span *span, char *base, int64_t start, int64_t nbytes,
                 bool scatter) {
    const at_axis one = {1, 1};
    const at_axis *axes = span->axes;
    int64_t outer = span->rank;
    bool dense = axes[outer - 1].stride == 1 || axes[outer - 1].stride == -1;
    at_axis item = dense ? axes[--outer] : one;
    at_axis row = outer ? axes[--outer] : one;
    at_axis plane = outer ? axes[--outer] : one;
    int64_t row_bytes = row.size * item.size;

    for (int64_t done = 0; nbytes; packed += done, start += done, nbytes -= done) {
        int64_t byte = start % item.size, column = start / item.size % row.size;
        int64_t line = start / row_bytes % plane.size, rest = start / row_bytes / plane.size;
        char *at = base + byte * item.stride + column * row.stride + line * plane.stride;
        for (int64_t axis = outer - 1; axis >= 0; rest /= axes[axis--].size) {
            at += rest % axes[axis].size * axes[axis].stride;
        }
        at_axis part = item;
        int64_t count = at_min(row.size - column, nbytes / item.size), lines = 1;
        if (byte || !count) {
            part.size = at_min(item.size - byte, nbytes);
            count = 1;
        } else if (count == row.size) {
            lines = at_min(plane.size - line, nbytes / row_bytes);
        }
        bool transposed = lines > 1 && llabs(plane.stride) < llabs(row.stride);
        int64_t tile = transposed ? TILE : count;
        for (int64_t first = 0; first < count; first += tile) {
            for (int64_t i = 0; i < lines; i++) {
                copy_row(packed + i * row_bytes + first * item.size,
                         at + i * plane.stride + first * row.stride, at_min(tile, count - first),
                         row.stride, part, scatter);
            }
        }
        done = lines * count * part.size;
    }
}

void at_gather(char *packed, const at_span *span, char *base, int64_t start, int64_t nbytes) {
    walk(packed, span, base, start, nbytes, false);
}

void at_scatter(char *packed, const at_span *span, char *base, int64_t start, int64_t nbytes) {
    walk(packed, span, base, start, nbytes, true);
}
