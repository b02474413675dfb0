/* What moves and uploads share. */
#ifndef AT_MOVE_H
#define AT_MOVE_H

#include "core.h"

/* Bytes from `start` on. `span` indexes the table of spans, or is 0 where they are one run. */
typedef struct {
    int64_t base, span, start;
} side;

/* What one step does of a piece. Python reads these back. */
typedef struct {
    int64_t piece, start, nbytes, crc, outcome;
} part;
enum { MOVED, SUSPECT, CUT_SHORT };

#endif
