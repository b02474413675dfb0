/* CRC-32, as in zip and zlib. */
#ifndef AT_CRC_H
#define AT_CRC_H

#include "core.h"

AT_EXPORT uint32_t at_crc(uint32_t crc, const void *data, size_t nbytes);

/* The CRC of two pieces end to end, from the CRC of each. */
AT_EXPORT uint32_t at_crc_join(uint32_t first, uint32_t second, uint64_t second_bytes);

#endif
