/* The innermost loop of a matrix product: a tile of up to ROWS rows, by one panel. */

#pragma once
#include "products.h"

#if defined(__AVX512F__) || defined(__aarch64__)
#define ROWS 12 /* 32 registers */
#else
#define ROWS 6
#endif

/* A pair is a word with the bfloat16 values of two depths that are LANES apart. Where the processor cannot multiply
 * pairs, no factor is ever put in pairs. */
#if defined(__AVX512BF16__) && defined(__AVX512BW__)
#include <immintrin.h>
#define HAS_PAIRS 1
INLINE floats paired(floats low, floats high) {
    words order;
    UNROLLED(i, LANES) order[i] = i | (i + LANES) << 16;
    return (floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
INLINE floats add_pairs(floats sums, const float *left, floats right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)right, (__m512bh)_mm512_set1_ps(*left));
}
#else
#define HAS_PAIRS 0
#define paired(low, high) (__builtin_trap(), (low) + (high))
#define add_pairs(sums, left, right) (__builtin_trap(), sums)
#endif

/* Of a panel. NARROW_AS_PAIRS is a narrow panel that is put in pairs while it is read. */
enum { WIDE, NARROW, PAIRS, NARROW_AS_PAIRS };

/* Memory to ask for while a tile is multiplied, `step` bytes at each depth. */
typedef struct {
    const char *from;
    i64 step;
} Ahead;

typedef struct {
    const float *left; /* [words / LANES, rows, LANES] */
    const char *panel;
    i64 words;          /* of depth: floats or pairs */
    const float *start; /* what the sums start from, if not zero */
    i64 start_step;
    float *out;
    i64 out_step;
    Ahead ahead;
} Tile;

INLINE floats low_half(words bits) { return (floats)(bits << 16); }
INLINE floats high_half(words bits) { return (floats)(bits & 0xffff0000); }
INLINE floats low_halves(words first, words second) { return (floats)((first & 0xffff) | second << 16); }
INLINE floats high_halves(words first, words second) { return (floats)(first >> 16 | (second & 0xffff0000)); }
INLINE i64 line_of(i64 narrow) { return PANEL * (narrow ? 2 : 4); }

INLINE void multiply_shaped(const Tile *tile, const int rows, const int kind) {
    floats sums[ROWS][2];
    UNROLLED(r, rows)
        UNROLLED(v, 2)
            sums[r][v] = tile->start ? load(tile->start + r * tile->start_step + v * LANES, LANES) : splat(0);
    const float *left = tile->left;
    const char *panel = tile->panel, *ahead = tile->ahead.from;
    const i64 line = line_of(kind == NARROW || kind == NARROW_AS_PAIRS), ahead_step = tile->ahead.step;
    for (i64 rest = tile->words; rest > 0; rest -= LANES, left += (rows - 1) * LANES) {
        for (const float *end = left + least(LANES, rest); left < end; left++, panel += line) {
            const words bits = (words)load(panel, LANES);
            floats right[2];
            if (kind == NARROW) right[0] = low_half(bits), right[1] = high_half(bits);
            else if (kind == NARROW_AS_PAIRS) {
                const words later = (words)load(panel + LANES * line, LANES);
                right[0] = low_halves(bits, later), right[1] = high_halves(bits, later);
            } else right[0] = (floats)bits, right[1] = load(panel + sizeof(floats), LANES);
            UNROLLED(depth, kind < PAIRS ? 1 : 2) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
            UNROLLED(r, rows)
                UNROLLED(v, 2)
                    sums[r][v] = kind < PAIRS ? sums[r][v] + left[r * LANES] * right[v]
                                              : add_pairs(sums[r][v], left + r * LANES, right[v]);
        }
        if (kind == NARROW_AS_PAIRS) panel += LANES * line;
    }
    UNROLLED(r, rows)
        UNROLLED(v, 2) store(tile->out + r * tile->out_step + v * LANES, sums[r][v], LANES);
}

/* The sums stay in registers only if the compiler knows the shape. */
#define SHAPE(rows)                                                                                  \
    case rows:                                                                                       \
        if (HAS_PAIRS && kind == PAIRS) multiply_shaped(tile, rows, PAIRS);                          \
        else if (HAS_PAIRS && kind == NARROW_AS_PAIRS) multiply_shaped(tile, rows, NARROW_AS_PAIRS); \
        else if (kind == NARROW) multiply_shaped(tile, rows, NARROW);                                \
        else multiply_shaped(tile, rows, WIDE);                                                      \
        break;

static void multiply_whole(const Tile *tile, i64 rows, int kind) {
    switch (rows) {
        SHAPE(1)
        SHAPE(2)
        SHAPE(3)
        SHAPE(4)
        SHAPE(5) SHAPE(6)
#if ROWS > 6
            SHAPE(7) SHAPE(8) SHAPE(9) SHAPE(10) SHAPE(11) SHAPE(12)
#endif
    }
}

INLINE void multiply_tile(const Tile *tile, i64 rows, i64 columns, int kind) {
    if (columns == PANEL) return multiply_whole(tile, rows, kind);
    float whole[ROWS][PANEL] = {0};
    Tile padded = *tile;
    padded.start = padded.out = whole[0], padded.start_step = padded.out_step = PANEL;
    for (i64 r = 0; tile->start && r < rows; r++) memcpy(whole[r], tile->start + r * tile->start_step, 4 * columns);
    multiply_whole(&padded, rows, kind);
    for (i64 r = 0; r < rows; r++) memcpy(tile->out + r * tile->out_step, whole[r], 4 * columns);
}
