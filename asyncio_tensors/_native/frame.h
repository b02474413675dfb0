/* Framing finds how long an npy record is. It is the only C that reads untrusted bytes. */
#ifndef AT_FRAME_H
#define AT_FRAME_H

#include "core.h"

enum { AT_MOST_HEADER_BYTES = 524 }; /* as far as Python's parser remembers headers */

/* Records that follow one another with one header. This is a row of a table that Python reads. */
typedef struct {
    int64_t count, header_bytes, value_bytes;
} at_run;

/* The record that `data` begins with, as a run of one. The count is 0 if its header is unusual
   or not all there. This does not validate: Python's parser must agree before the sizes count. */
at_run at_frame(const uint8_t *data, int64_t nbytes);

/* Whether more bytes may yet make a header of these. */
bool at_header_is_short(const uint8_t *data, int64_t nbytes);

#endif
