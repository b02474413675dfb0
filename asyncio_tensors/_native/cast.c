/* Three kinds of cast: among floats, from integers, and from one byte through a table.

   Floats go by way of float32, a block at a time, in loops that compilers vectorise. Those are
   right for all but NaN, and give the greatest magnitude that they saw. Only a block with a result
   that is not finite is looked at again. */
#include "cast.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"

#define INLINE static inline __attribute__((always_inline))
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define LOAD(type, name, values, i)                                                                \
    type name;                                                                                     \
    memcpy(&name, (const char *)(values) + (i) * sizeof(type), sizeof(type))
/* NOLINTEND(bugprone-macro-parentheses) */
#define STORE(type, values, i, value)                                                              \
    memcpy((char *)(values) + (i) * sizeof(type), &(type){value}, sizeof(type))

enum { BLOCK = 1024, MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000 };

/* One float, to or from the bits of a float32. */

typedef union {
    float value;
    uint32_t bits;
} single;

typedef union {
    double value;
    uint64_t bits;
} twofold;

INLINE uint32_t from_double(double value) { return (single){.value = (float)value}.bits; }
INLINE double to_double(uint32_t bits) { return (single){.bits = bits}.value; }

/* Keeps 12 bits of the fraction, and sets the last if any is lost, so that to round the result to
   16 bits is to round the double once. */
INLINE uint32_t from_double_odd(uint64_t bits) {
    const uint64_t lost = (UINT64_C(1) << 40) - 1;
    return from_double((twofold){.bits = (bits | ((bits & lost) + lost)) & ~lost}.value);
}

INLINE uint32_t from_bfloat(uint16_t bits) { return (uint32_t)bits << 16; }
INLINE uint16_t to_bfloat(uint32_t bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }

INLINE uint32_t from_half(uint16_t half) {
    uint32_t size = half & 0x7FFF, normal = (size << 13) + (112u << 23);
    uint32_t tiny = (single){.value = (float)(int32_t)size * 0x1p-24f}.bits;
    uint32_t is_tiny = -(uint32_t)(size < 0x400), special = size >= 0x7C00 ? INFINITE : 0;
    return (uint32_t)(half & 0x8000) << 16 | (tiny & is_tiny) | (normal & ~is_tiny) | special;
}

INLINE uint16_t to_half(uint32_t bits) {
    uint32_t size = bits & MAGNITUDE, is_tiny = -(uint32_t)(size < 113u << 23);
    /* Floats from 0.5 to 1 are as far apart as subnormal halves, so the sum does the rounding. */
    uint32_t tiny = (single){.value = (single){.bits = size}.value + 0.5f}.bits - (126u << 23);
    uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    normal = normal < 0x7C00 ? normal : 0x7C00;
    return (uint16_t)((bits >> 16 & 0x8000) | (tiny & is_tiny) | (normal & ~is_tiny));
}

/* Many floats. Each loop gives the greatest magnitude on its float32 side, as bits. */

typedef int32_t loop(void *restrict target, const void *restrict source, size_t count);

INLINE int32_t greater(int32_t most, uint32_t bits) {
    int32_t size = (int32_t)(bits & MAGNITUDE);
    return size > most ? size : most;
}

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTORS __attribute__((target("avx2,f16c")))
#else
#define VECTORS
#endif

#define LOOP(name, each, target_type, source_type, float32)                                        \
    static int32_t name(void *restrict target, const void *restrict source, size_t count) {        \
        int32_t most = 0;                                                                          \
        for (size_t i = 0; i < count; i++) {                                                       \
            LOAD(source_type, before, source, i);                                                  \
            target_type after = each(before);                                                      \
            STORE(target_type, target, i, after);                                                  \
            most = greater(most, float32);                                                         \
        }                                                                                          \
        return most;                                                                               \
    }
#define LOOPS(each, ...)                                                                           \
    LOOP(each##_plain, each, __VA_ARGS__) VECTORS LOOP(each##_vectors, each, __VA_ARGS__)

LOOPS(from_double, uint32_t, double, after)
LOOPS(from_double_odd, uint32_t, uint64_t, after)
LOOPS(to_double, double, uint32_t, before)
LOOPS(from_bfloat, uint32_t, uint16_t, after)
LOOPS(to_bfloat, uint16_t, uint32_t, before)
LOOP(from_half_plain, from_half, uint32_t, uint16_t, after)
LOOP(to_half_plain, to_half, uint16_t, uint32_t, before)

/* Compilers do not find the instructions for float16 by themselves. */
#if defined(__x86_64__)
typedef __m128i halves;
typedef __v8si singles;
#define WIDEN(values) ((singles)_mm256_cvtph_ps(values))
#define NARROW(values) _mm256_cvtps_ph((__m256)(values), _MM_FROUND_TO_NEAREST_INT)
#define GREATER(a, b) ((singles)_mm256_max_epi32((__m256i)(a), (__m256i)(b)))
#elif defined(__aarch64__)
#include <arm_neon.h>
typedef uint16x4_t halves;
typedef int32x4_t singles;
#define WIDEN(values) vreinterpretq_s32_f32(vcvt_f32_f16(vreinterpret_f16_u16(values)))
#define NARROW(values) vreinterpret_u16_f16(vcvt_f16_f32(vreinterpretq_f32_s32(values)))
#define GREATER vmaxq_s32
#endif

#ifdef WIDEN
#define HALF_LOOP(name, each, target_type, source_type, float32)                                   \
    VECTORS static int32_t name##_vectors(void *restrict target, const void *restrict source,      \
                                          size_t count) {                                          \
        const size_t width = sizeof(halves) / 2, whole = count / width;                            \
        singles sizes = {0};                                                                       \
        int32_t most =                                                                             \
            name##_plain((char *)target + whole * sizeof(target_type),                             \
                         (const char *)source + whole * sizeof(source_type), count % width);       \
        for (size_t i = 0; i < whole; i++) {                                                       \
            LOAD(source_type, before, source, i);                                                  \
            target_type after = each(before);                                                      \
            memcpy((char *)target + i * sizeof after, &after, sizeof after);                       \
            sizes = GREATER(sizes, (float32) & MAGNITUDE);                                         \
        }                                                                                          \
        for (size_t i = 0; i < width; i++) {                                                       \
            most = greater(most, (uint32_t)sizes[i]);                                              \
        }                                                                                          \
        return most;                                                                               \
    }
HALF_LOOP(from_half, WIDEN, singles, halves, after)
HALF_LOOP(to_half, NARROW, halves, singles, before)
#else
#define from_half_vectors from_half_plain
#define to_half_vectors to_half_plain
#endif

typedef struct {
    const char *name;
    int bytes, fraction_bits;
    int32_t limit;         /* the least float32 that is not finite in this format */
    loop *from[2], *to[2]; /* without and with AT_VECTORS; null for float32 */
} format;

#define BOTH(each) {each##_plain, each##_vectors}
static const format formats[] = {
    {"float64", 8, 52, INFINITE, BOTH(from_double), BOTH(to_double)},
    {"float32", 4, 23, INFINITE, {NULL}, {NULL}},
    {"float16", 2, 10, 0x477FF000, BOTH(from_half), BOTH(to_half)},
    {"bfloat16", 2, 7, 0x7F7F8000, BOTH(from_bfloat), BOTH(to_bfloat)},
};
static loop *const from_double_once[2] = BOTH(from_double_odd);

typedef struct {
    at_cast cast;
    const format *into, *out_of;
    loop *const *from;
    bool keeps_payload, quiets, exact; /* the last: it never needs mending */
} float_cast;

static uint64_t sign_of(const format *of) { return UINT64_C(1) << (8 * of->bytes - 1); }
static uint64_t fraction_of(const format *of) { return (UINT64_C(1) << of->fraction_bits) - 1; }
static uint64_t infinity_of(const format *of) { return sign_of(of) - 1 - fraction_of(of); }

static uint64_t bits_at(const void *values, size_t i, int bytes) {
    if (bytes == 2) {
        LOAD(uint16_t, bits, values, i);
        return bits;
    }
    if (bytes == 4) {
        LOAD(uint32_t, bits, values, i);
        return bits;
    }
    LOAD(uint64_t, bits, values, i);
    return bits;
}

static uint64_t nan_from(const float_cast *self, uint64_t bits) {
    const format *into = self->into, *out_of = self->out_of;
    uint64_t payload = bits << (64 - out_of->fraction_bits) >> (64 - into->fraction_bits);
    if (!self->keeps_payload) {
        payload = 0;
    }
    if (self->quiets) {
        payload |= UINT64_C(1) << (into->fraction_bits - 1);
    }
    return (bits & sign_of(out_of) ? sign_of(into) : 0) | infinity_of(into) | payload | !payload;
}

/* Put a block's NaNs right. True if a finite value became infinite. */
static bool mend(const float_cast *self, void *target, const void *source, const void *middle,
                 size_t count) {
    const format *into = self->into, *out_of = self->out_of;
    const uint64_t magnitude = sign_of(out_of) - 1, infinity = infinity_of(out_of);
    const int32_t limit = into->limit;
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        if (greater(0, (uint32_t)bits_at(middle, i, 4)) < limit) {
            continue;
        }
        uint64_t bits = bits_at(source, i, out_of->bytes);
        overflowed |= (bits & magnitude) < infinity;
        if ((bits & magnitude) <= infinity) {
            continue;
        }
        uint64_t nan = nan_from(self, bits);
        if (into->bytes == 2) {
            STORE(uint16_t, target, i, (uint16_t)nan);
        }
        if (into->bytes == 4) {
            STORE(uint32_t, target, i, (uint32_t)nan);
        }
        if (into->bytes == 8) {
            STORE(uint64_t, target, i, nan);
        }
    }
    return overflowed;
}

static bool among_floats(const at_cast *cast, void *target, const void *source, size_t count) {
    const float_cast *self = (const float_cast *)cast;
    loop *from = self->from[at_cpu_has(AT_VECTORS)], *to = self->into->to[at_cpu_has(AT_VECTORS)];
    _Alignas(64) uint32_t buffer[BLOCK];
    bool suspect = false;
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t size = count - done < BLOCK ? count - done : BLOCK;
        void *after = (char *)target + done * (size_t)cast->target_bytes;
        const void *before = (const char *)source + done * (size_t)cast->source_bytes;
        const void *middle = !from ? before : !to ? after : buffer;
        int32_t most = from ? from(to ? buffer : after, before, size) : 0;
        if (to) {
            most = to(after, middle, size);
        }
        if (most >= self->into->limit && !self->exact) {
            suspect |= mend(self, after, before, middle, size);
        }
    }
    return suspect;
}

static const format *format_named(const char *name) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (!strcmp(formats[i].name, name)) {
            return &formats[i];
        }
    }
    return NULL;
}

/* Between two different `formats`. The flags say what `astype` does, which depends on the dtypes,
   the processor and the version: whether NaN keeps its payload and becomes quiet, and whether a
   float64 is rounded straight to 16 bits. */
AT_EXPORT at_cast *at_cast_floats(const char *into, const char *out_of, bool keeps_payload,
                                  bool quiets, bool rounds_once) {
    const format *target = format_named(into), *source = format_named(out_of);
    float_cast *self = target && source ? malloc(sizeof *self) : NULL;
    if (!self) {
        return NULL;
    }
    /* Widening keeps the payload, and makes it quiet only in float64; for float16, that varies. */
    bool widens = target->bytes > source->bytes && strcmp(out_of, "float16") != 0;
    bool exact = widens && keeps_payload && quiets == (target->bytes == 8);
    loop *const *from = rounds_once ? from_double_once : source->from;
    at_cast cast = {among_floats, target->bytes, source->bytes};
    *self = (float_cast){cast, target, source, from, keeps_payload, quiets, exact};
    return &self->cast;
}

/* From integers and bools. Each loop is C's own conversion. */

typedef char truth_t; /* NumPy's bool, where any byte but 0 is true */

#define TO_FLOATS(X, out_of) X(float32, float, out_of) X(float64, double, out_of)
#define TO_ALL(X, out_of) X(int32, int32_t, out_of) X(int64, int64_t, out_of) TO_FLOATS(X, out_of)
/* clang-format off */
#define INTEGER_PAIRS(X)                                                                 \
    X(int8, int8_t, truth) X(uint8, uint8_t, truth)                                      \
    X(int16, int16_t, int8) X(int16, int16_t, uint8) X(uint16, uint16_t, uint8)          \
    TO_ALL(X, truth) TO_ALL(X, int8) TO_ALL(X, uint8) TO_ALL(X, int16) TO_ALL(X, uint16) \
    X(int64, int64_t, int32) X(int64, int64_t, uint32) X(int32, int32_t, int64)          \
    TO_FLOATS(X, int32) TO_FLOATS(X, uint32) TO_FLOATS(X, int64)
/* clang-format on */

#define INTEGER_LOOP(name, type, out_of)                                                           \
    static bool name(const at_cast *cast, void *restrict target, const void *restrict source,      \
                     size_t count) {                                                               \
        (void)cast;                                                                                \
        const bool narrows = _Generic((type)0, int32_t: sizeof(out_of##_t) == 8, default: false);  \
        uint64_t beyond = 0;                                                                       \
        for (size_t i = 0; i < count; i++) {                                                       \
            LOAD(out_of##_t, value, source, i);                                                    \
            STORE(type, target, i, (type) _Generic(value, truth_t: value != 0, default: value));   \
            if (narrows) {                                                                         \
                beyond |= ((uint64_t)value - (uint64_t)INT32_MIN) >> 32;                           \
            }                                                                                      \
        }                                                                                          \
        return beyond;                                                                             \
    }
#define INTEGER_LOOPS(into, type, out_of)                                                          \
    INTEGER_LOOP(out_of##_to_##into##_plain, type, out_of)                                         \
    VECTORS INTEGER_LOOP(out_of##_to_##into##_vectors, type, out_of)
INTEGER_PAIRS(INTEGER_LOOPS)

#define INTEGER_ENTRY(into, type, out_of)                                                          \
    {#into,                                                                                        \
     #out_of,                                                                                      \
     {{out_of##_to_##into##_plain, sizeof(type), sizeof(out_of##_t)},                              \
      {out_of##_to_##into##_vectors, sizeof(type), sizeof(out_of##_t)}}},
static const struct {
    const char *into, *out_of;
    at_cast casts[2];
} integer_casts[] = {INTEGER_PAIRS(INTEGER_ENTRY)};

/* Null if there is no such loop. */
AT_EXPORT const at_cast *at_cast_integers(const char *into, const char *out_of) {
    if (!strcmp(out_of, "bool")) {
        out_of = "truth";
    }
    for (size_t i = 0; i < sizeof integer_casts / sizeof *integer_casts; i++) {
        if (!strcmp(integer_casts[i].into, into) && !strcmp(integer_casts[i].out_of, out_of)) {
            return &integer_casts[i].casts[at_cpu_has(AT_VECTORS)];
        }
    }
    return NULL;
}

/* From one byte, through a table. */

typedef struct {
    at_cast cast;
    bool checks;
    uint8_t suspect[256], results[256 * 8];
} table_cast;

INLINE void look_up(char *restrict target, const uint8_t *restrict source, size_t count,
                    const uint8_t *restrict results, size_t bytes) {
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++) {
        memcpy(target + i * bytes, results + source[i] * bytes, bytes);
    }
}

static bool by_table(const at_cast *cast, void *target, const void *source, size_t count) {
    const table_cast *self = (const table_cast *)cast;
    if (cast->target_bytes == 1) {
        look_up(target, source, count, self->results, 1);
    }
    if (cast->target_bytes == 2) {
        look_up(target, source, count, self->results, 2);
    }
    if (cast->target_bytes == 4) {
        look_up(target, source, count, self->results, 4);
    }
    if (cast->target_bytes == 8) {
        look_up(target, source, count, self->results, 8);
    }
    uint8_t suspect = 0;
    if (self->checks) {
        for (size_t i = 0; i < count; i++) {
            suspect |= self->suspect[((const uint8_t *)source)[i]];
        }
    }
    return suspect;
}

/* For each of the 256 patterns: a result of 1, 2, 4 or 8 bytes, and 1 if it is suspect, or 0. */
AT_EXPORT at_cast *at_cast_table(const void *results, int64_t target_bytes, const void *suspect) {
    table_cast *self = malloc(sizeof *self);
    if (!self) {
        return NULL;
    }
    self->cast = (at_cast){by_table, target_bytes, 1};
    self->checks = memchr(suspect, 1, sizeof self->suspect);
    memcpy(self->suspect, suspect, sizeof self->suspect);
    memcpy(self->results, results, 256 * (size_t)target_bytes);
    return &self->cast;
}

AT_EXPORT bool at_cast_convert(const at_cast *cast, void *target, const void *source,
                               size_t count) {
    return cast->convert(cast, target, source, count);
}
