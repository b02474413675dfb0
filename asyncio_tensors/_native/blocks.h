/* Whole pages for results and buffers. Sizes are multiples of the page size. */
#ifndef AT_BLOCKS_H
#define AT_BLOCKS_H

#include "core.h"

/* The address of `size` bytes; or 0. */
AT_EXPORT int64_t at_block_take(int64_t size);

/* Give a block back, to a cache of no more than `most` bytes. */
AT_EXPORT void at_block_give(int64_t start, int64_t size, int64_t most);

/* The same for the end of a block, whose start is kept. */
void at_block_give_end(int64_t start, int64_t size, int64_t most);

#endif
