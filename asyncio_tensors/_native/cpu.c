#include "cpu.h"

atomic_uint at_cpu;

#if defined(__x86_64__)
#include <cpuid.h>

/* Not `__builtin_cpu_supports`, which is always false in a library that zig has linked. */
static unsigned features(void) {
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    __get_cpuid(1, &a, &b, &c, &d);
    unsigned found = c & bit_PCLMUL ? AT_CRC : 0, basic = c;
    if (basic & bit_OSXSAVE) {
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    }
    bool system_saves_vectors = (saved & 6) == 6;
    if (!system_saves_vectors || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) {
        return found;
    }
    return found | (basic & bit_F16C ? AT_VECTORS : 0) | (c & bit_VPCLMULQDQ ? AT_WIDE_CRC : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static unsigned features(void) {
    return AT_VECTORS | (getauxval(AT_HWCAP) & HWCAP_CRC32 ? AT_CRC : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
static unsigned features(void) { return AT_VECTORS | AT_CRC; }
#else
static unsigned features(void) { return 0; }
#endif

__attribute__((constructor)) static void detect(void) { at_cpu = features(); }
