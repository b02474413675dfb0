#include "frame.h"

#include <string.h>

#define TOO_LARGE (INT64_C(1) << 31)

static bool is_digit(uint8_t byte) { return byte >= '0' && byte <= '9'; }

/* Step over the digits at `*at`. Their value, or TOO_LARGE. */
static int64_t number(const uint8_t **at, const uint8_t *end) {
    int64_t value = 0;
    for (; *at < end && is_digit(**at); ++*at) {
        value = at_min(value * 10 + (**at - '0'), TOO_LARGE);
    }
    return value;
}

/* From the first string such as '<f4'; 0 if there is none. */
static int64_t item_bytes(const uint8_t *at, const uint8_t *end) {
    for (; end - at > 2; at++) {
        if (*at == '<' || *at == '>' || *at == '|') {
            int64_t width = at[1] == 'U' ? 4 : 1;
            at += 2;
            return at_min(width * number(&at, end), TOO_LARGE);
        }
    }
    return 0;
}

/* Where its text starts. */
static int64_t text_start(const uint8_t *header) { return header[6] == 1 ? 10 : 12; }

/* As far as these bytes tell: at least that many, or TOO_LARGE if it is no header. */
static int64_t header_bytes(const uint8_t *data, int64_t nbytes) {
    if (memcmp(data, "\x93NUMPY", (size_t)at_min(nbytes, 6)) != 0) {
        return TOO_LARGE;
    }
    return nbytes < 12 ? 12 : text_start(data) + data[8] + ((int64_t)data[9] << 8);
}

bool at_header_is_short(const uint8_t *data, int64_t nbytes) {
    int64_t size = header_bytes(data, nbytes);
    return nbytes < size && size <= AT_MOST_HEADER_BYTES;
}

at_run at_frame(const uint8_t *data, int64_t nbytes) {
    const at_run unusual = {0, 0, 0};
    int64_t size = header_bytes(data, nbytes);
    if (size > at_min(nbytes, AT_MOST_HEADER_BYTES)) {
        return unusual;
    }
    int64_t start = text_start(data);
    const uint8_t *end = data + size, *at = memchr(data + start, '(', (size_t)(size - start));
    int64_t values = item_bytes(data + start, end);
    if (!at || !values) {
        return unusual;
    }
    while (at < end && *at != ')') {
        if (is_digit(*at)) {
            values = at_min(values * number(&at, end), TOO_LARGE);
        } else {
            at++;
        }
    }
    return values < TOO_LARGE ? (at_run){1, size, values} : unusual;
}
