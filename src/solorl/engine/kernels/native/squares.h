/* The twin of `multiply_tile` on Intel's AMX, whose registers hold squares of 16 by 16 words. Factors are in pairs. */

#pragma once
#include "tiles.h"

#define SQUARE_ROWS (2 * LANES)

#if HAS_PAIRS && defined(__AMX_BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

/* Linux saves these registers only for a process that has asked for them. */
static int squares_allowed(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

INLINE void open_squares(void) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

INLINE void close_squares(void) { _tile_release(); }

/* Registers 0 to 3 hold the sums, 4 and 5 the left factor, 6 and 7 the right. A square reads past the tile's last row,
 * and the sums of those rows are dropped. */
static void multiply_squares(const Tile *tile, i64 rows, i64 columns) {
    _Alignas(LINE) float padded[SQUARE_ROWS][PANEL];
    const int tall = rows > LANES, whole = columns == PANEL && rows % LANES == 0;
    const float *start = tile->start && !whole ? padded[0] : tile->start;
    float *out = whole ? tile->out : padded[0];
    const i64 start_step = whole ? tile->start_step : PANEL, out_step = whole ? tile->out_step : PANEL;
    for (i64 r = 0; !whole && start && r < rows; r++)
        for (i64 c = 0; c < columns; c += LANES)
            store(padded[r] + c, load(tile->start + r * tile->start_step + c, columns - c), LANES);
    __asm__ volatile("" ::: "memory"); /* GCC does not know that these instructions read memory */
    if (start) {
        _tile_loadd(0, start, 4 * start_step);
        _tile_loadd(1, start + LANES, 4 * start_step);
        if (tall) _tile_loadd(2, start + LANES * start_step, 4 * start_step);
        if (tall) _tile_loadd(3, start + LANES * start_step + LANES, 4 * start_step);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    const char *ahead = tile->ahead.from;
    const i64 stride = tile->ahead.step < LINE ? LINE : tile->ahead.step;
    for (i64 k = 0; k < tile->words; k += LANES) {
        _tile_stream_loadd(4, tile->left + k * rows, LINE);
        _tile_loadd(6, tile->panel + k * 2 * LINE, 2 * LINE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, tile->panel + k * 2 * LINE + LINE, 2 * LINE);
        _tile_dpbf16ps(1, 4, 7);
        if (tall) {
            _tile_stream_loadd(5, tile->left + k * rows + LANES * LANES, LINE);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        for (const char *end = tile->ahead.from + 2 * (k + LANES) * tile->ahead.step; ahead < end; ahead += stride)
            __builtin_prefetch(ahead, 0, 2);
    }
    _tile_stored(0, out, 4 * out_step);
    _tile_stored(1, out + LANES, 4 * out_step);
    if (tall) _tile_stored(2, out + LANES * out_step, 4 * out_step);
    if (tall) _tile_stored(3, out + LANES * out_step + LANES, 4 * out_step);
    for (i64 r = 0; !whole && r < rows; r++)
        for (i64 c = 0; c < columns; c += LANES)
            store(tile->out + r * tile->out_step + c, load(padded[r] + c, LANES), columns - c);
}
#else
#define squares_allowed() 0
#define open_squares() __builtin_trap()
#define close_squares() __builtin_trap()
#define multiply_squares(tile, rows, columns) __builtin_trap()
#endif
