/* A `state` is a CRC before its final inversion. Polynomials are reflected: bit 31 is 1. */
#include "crc.h"

#include <string.h>

#include "cpu.h"

static uint32_t tables[8][256]; /* the state after a byte, and then 0 to 7 zero bytes */
static uint32_t squares[32];    /* x to the power of 1, 2, 4, ...; the next is x again */

static uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? 0xEDB88320 : 0); }

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b)) {
        product ^= a >> 31 ? b : 0;
    }
    return product;
}

/* Times x to the power of `count << scale`. */
static uint32_t shifted(uint32_t a, uint64_t count, unsigned scale) {
    for (; count; count >>= 1, scale++) {
        if (count & 1) {
            a = multiply(a, squares[scale % 32]);
        }
    }
    return a;
}

static uint32_t by_table(uint32_t state, const uint8_t *data, size_t nbytes) {
    for (; nbytes >= 8; data += 8, nbytes -= 8) {
        uint64_t before = state;
        state = 0;
        for (int i = 0; i < 8; i++) {
            state ^= tables[7 - i][data[i] ^ (uint8_t)(before >> 8 * i)];
        }
    }
    for (size_t i = 0; i < nbytes; i++) {
        state = state >> 8 ^ tables[0][data[i] ^ (uint8_t)state];
    }
    return state;
}

#if defined(__x86_64__)
#include <immintrin.h>

#define NARROW __attribute__((target("pclmul")))
#define WIDE __attribute__((target("pclmul,avx2,vpclmulqdq")))

/* Folding replaces 16 bytes with a product that has the same effect on the CRC further on, and
   adds that to the data there. A row of cells is folded at once, to hide the latency. */
enum { CELL = 16, CELLS = 8, ROW = CELL * CELLS };
static __m128i by_cell, by_row;

static __m128i factors(uint64_t nbytes) {
    return _mm_set_epi64x(shifted(1u << 31, 8 * nbytes - 33, 0),
                          shifted(1u << 31, 8 * nbytes + 31, 0));
}

static void prepare_instructions(void) {
    by_cell = factors(CELL);
    by_row = factors(ROW);
}

static __m128i cell_at(const uint8_t *data, size_t index) {
    __m128i cell;
    memcpy(&cell, data + index * CELL, CELL);
    return cell;
}

NARROW static __m128i fold(__m128i cell, __m128i by, __m128i onto) {
    return _mm_clmulepi64_si128(cell, by, 0) ^ _mm_clmulepi64_si128(cell, by, 0x11) ^ onto;
}

NARROW static void fold_rows(__m128i *restrict row, const uint8_t *data, size_t rows) {
    for (; rows; rows--, data += ROW) {
        for (size_t i = 0; i < CELLS; i++) {
            row[i] = fold(row[i], by_row, cell_at(data, i));
        }
    }
}

WIDE static void fold_rows_wide(__m128i *restrict row, const uint8_t *data, size_t rows) {
    __m256i pairs[CELLS / 2], by = _mm256_broadcastsi128_si256(by_row), onto;
    for (size_t i = 0; i < CELLS / 2; i++) {
        pairs[i] = _mm256_set_m128i(row[2 * i + 1], row[2 * i]);
    }
    for (; rows; rows--) {
        for (size_t i = 0; i < CELLS / 2; i++, data += sizeof onto) {
            onto = _mm256_loadu_si256((const void *)data);
            pairs[i] = _mm256_clmulepi64_epi128(pairs[i], by, 0) ^
                       _mm256_clmulepi64_epi128(pairs[i], by, 0x11) ^ onto;
        }
    }
    for (size_t i = 0; i < CELLS / 2; i++) {
        _mm256_storeu_si256((void *)&row[2 * i], pairs[i]);
    }
}

NARROW static uint32_t by_instructions(uint32_t state, const uint8_t *data, size_t nbytes) {
    if (nbytes < ROW) {
        return by_table(state, data, nbytes);
    }
    __m128i row[CELLS];
    memcpy(row, data, ROW);
    row[0] ^= _mm_cvtsi32_si128((int)state);
    (at_cpu_has(AT_WIDE_CRC) ? fold_rows_wide : fold_rows)(row, data + ROW, nbytes / ROW - 1);
    __m128i last = row[0];
    for (size_t i = 1; i < CELLS; i++) {
        last = fold(last, by_cell, row[i]);
    }
    for (size_t i = nbytes / ROW * CELLS; i < nbytes / CELL; i++) {
        last = fold(last, by_cell, cell_at(data, i));
    }
    state = by_table(0, (const uint8_t *)&last, CELL);
    return by_table(state, data + nbytes / CELL * CELL, nbytes % CELL);
}
#elif defined(__aarch64__) && defined(__AARCH64EL__)
/* Three stripes are summed at once, to hide the latency. */
enum { STRIPE = 16384, STRIPES = 3, ROW = STRIPE * STRIPES };
static uint32_t by_stripe;

static void prepare_instructions(void) { by_stripe = shifted(1u << 31, STRIPE, 3); }

/* In assembly, since compilers disagree about how one function asks for the extension. */
static uint32_t add_word(uint32_t state, const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(state) : "r"(word));
    return state;
}

static uint32_t by_instructions(uint32_t state, const uint8_t *data, size_t nbytes) {
    for (; nbytes >= ROW; data += ROW, nbytes -= ROW) {
        uint32_t sums[STRIPES] = {state};
        for (size_t at = 0; at < STRIPE; at += 8) {
            for (size_t i = 0; i < STRIPES; i++) {
                sums[i] = add_word(sums[i], data + i * STRIPE + at);
            }
        }
        state = 0;
        for (size_t i = 0; i < STRIPES; i++) {
            state = multiply(state, by_stripe) ^ sums[i];
        }
    }
    for (; nbytes >= 8; data += 8, nbytes -= 8) {
        state = add_word(state, data);
    }
    return by_table(state, data, nbytes);
}
#else
static void prepare_instructions(void) {}
#define by_instructions by_table
#endif

__attribute__((constructor)) static void prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 64; bit++) {
            tables[bit / 8][byte] = state = times_x(state);
        }
    }
    squares[0] = 1u << 30;
    for (int i = 1; i < 32; i++) {
        squares[i] = multiply(squares[i - 1], squares[i - 1]);
    }
    prepare_instructions();
}

uint32_t at_crc(uint32_t crc, const void *data, size_t nbytes) {
    return ~(at_cpu_has(AT_CRC) ? by_instructions : by_table)(~crc, data, nbytes);
}

uint32_t at_crc_join(uint32_t first, uint32_t second, uint64_t second_bytes) {
    return shifted(first, second_bytes, 3) ^ second;
}
