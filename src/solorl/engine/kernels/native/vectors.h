/* Vectors as wide as this processor's, in the notation that GCC and Clang share. */

#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define ZIP(a, b) ZIP_8(a, b), ZIP_8(a + 4, b + 4)
#elif defined(__AVX__)
#define LANES 8
#define ZIP(a, b) ZIP_8(a, b)
#else
#define LANES 4
#define ZIP(a, b) a, b, a + 1, b + 1
#endif
#define ZIP_8(a, b) a, b, a + 1, b + 1, a + 2, b + 2, a + 3, b + 3

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__) /* given a number, it would unroll by that before it knows the count */
#define UNROLLED(index, count) _Pragma("clang loop unroll(full)") for (int index = 0; index < (count); index++)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#endif
#define LINE 64 /* bytes in a cache line */

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* A tensor [rows, heads, size] whose last dimension is dense. */
typedef struct {
    float *data;
    i64 row_step, head_step;
} Heads;

INLINE float *head_at(Heads heads, i64 row, i64 head) {
    return heads.data + row * heads.row_step + head * heads.head_step;
}

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 parts_of(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats where(ints condition, floats a, floats b) {
    return (floats)((condition & (ints)a) | (~condition & (ints)b));
}

/* These two move the first `count` lanes, or all of them. */
INLINE floats load(const void *source, i64 count) {
    floats whole, part = {0};
    if (count >= LANES) return memcpy(&whole, source, sizeof whole), whole;
    return memcpy(&part, source, 4 * count), part;
}

INLINE void store(float *target, floats values, i64 count) {
    floats part;
    if (count >= LANES) memcpy(target, &values, sizeof values);
    else part = values, memcpy(target, &part, 4 * count);
}

/* Of LANES vectors. Zipping the first half with the second moves one bit of a word's row number to its column. */
INLINE void transpose(words *square) {
    UNROLLED(round, __builtin_ctz(LANES)) {
        words zipped[LANES];
        UNROLLED(i, LANES / 2) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(0, LANES));
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(LANES / 2, LANES + LANES / 2));
        }
        UNROLLED(i, LANES) square[i] = zipped[i];
    }
}

/* e^x to float32's rounding, with x held within 60 of zero so that nothing later is subnormal. NaN stays NaN. */
INLINE floats exponential(floats x) {
    x = where(x < -60.f, splat(-60.f), where(x > 60.f, splat(60.f), x));
    /* Adding 1.5 x 2^23 rounds to a whole number n, which then stands in the low bits. */
    floats shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
    /* ln 2 in two parts, the first so short that its product with n is exact. */
    floats rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = rest * (1.f / 5040) + 1.f / 720;
    series = (((series * rest + 1.f / 120) * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f;
    return ((series * rest + 1.f) * rest + 1.f) * (floats)(((words)shifted + 127) << 23);
}
