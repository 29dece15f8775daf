/* Matrix products. The right factor is read in panels [depth, PANEL], against a tile of up to ROWS rows at a time.
 * Every sum runs in order of depth, so a result depends neither on the other rows nor on the number of threads. */

#include "team.h"

#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4 /* 32 registers */
#else
#define VECTORS 2
#endif
#define PANEL (VECTORS * LANES)
#define ROWS 6
#define TILES_IN_BLOCK 16 /* rows that stay in the cache while every panel passes */
#define DEPTH_IN_BLOCK 256
#define WORTH_SHARING (1 << 18) /* multiplications */

const i64 lanes = LANES, panel_width = PANEL;

typedef struct {
    const float *left;
    i64 row_step, depth_step, depth;
    const char *panel;
    const float *start; /* what the sums start from, if not zero */
    i64 start_step;
    float *out;
    i64 out_step;
    const char *ahead; /* memory to ask for on the way, ahead_step bytes at each depth */
    i64 ahead_step;
} Tile;

/* In a narrow panel, each word holds the bfloat16 weights of two neighbouring vectors. */
INLINE void multiply_shaped(const Tile *tile, const int rows, const int vectors, const int narrow) {
    const i64 line = PANEL * (narrow ? 2 : 4);
    floats sums[ROWS][VECTORS];
    UNROLLED(r, rows)
        UNROLLED(v, vectors)
            sums[r][v] = tile->start ? load(tile->start + r * tile->start_step + v * LANES, LANES) : splat(0);
    const float *left = tile->left;
    const char *panel = tile->panel, *ahead = tile->ahead;
    for (i64 k = tile->depth; k; k--, left += tile->depth_step, panel += line, ahead += tile->ahead_step) {
        floats weights[VECTORS];
        UNROLLED(v, vectors) {
            words bits = (words)load(panel + sizeof(floats) * (narrow ? v / 2 : v), LANES);
            weights[v] = (floats)(!narrow ? bits : v % 2 ? bits & 0xffff0000 : bits << 16);
        }
        for (int byte = 0; byte < line; byte += LINE) __builtin_prefetch(ahead + byte, 0, 2);
        UNROLLED(r, rows)
            UNROLLED(v, vectors) sums[r][v] += left[r * tile->row_step] * weights[v];
    }
    UNROLLED(r, rows)
        UNROLLED(v, vectors) store(tile->out + r * tile->out_step + v * LANES, sums[r][v], LANES);
}

/* The sums stay in registers only if the compiler knows the shape. */
#define SHAPES(rows)                                         \
    case rows:                                               \
        if (narrow) multiply_shaped(tile, rows, VECTORS, 1); \
        else if (slim) multiply_shaped(tile, rows, 2, 0);    \
        else multiply_shaped(tile, rows, VECTORS, 0);        \
        break;

static void multiply_whole(const Tile *tile, i64 rows, int slim, int narrow) {
    switch (rows) { SHAPES(1) SHAPES(2) SHAPES(3) SHAPES(4) SHAPES(5) SHAPES(6) }
}

static void multiply_tile(const Tile *tile, i64 rows, i64 columns, int narrow) {
    int slim = !narrow && columns <= 2 * LANES;
    if (columns == (slim ? 2 * LANES : PANEL)) return multiply_whole(tile, rows, slim, narrow);
    float whole[ROWS][PANEL] = {0};
    Tile padded = *tile;
    padded.start = padded.out = whole[0], padded.start_step = padded.out_step = PANEL;
    for (i64 r = 0; tile->start && r < rows; r++) memcpy(whole[r], tile->start + r * tile->start_step, 4 * columns);
    multiply_whole(&padded, rows, slim, narrow);
    for (i64 r = 0; r < rows; r++) memcpy(tile->out + r * tile->out_step, whole[r], 4 * columns);
}

/* A panel's place in the output, and the columns of LoRA's `lowered` that its `up` multiplies. */
typedef struct {
    i64 column, columns, low, rank;
} Span;

typedef struct {
    i64 depth, width, panels, narrow;
    const char *weight;
    const float *bias;
    const Span *spans;
    i64 largest_rank;
    const float *up; /* [panels, largest_rank, PANEL] */
} Layer;

typedef struct {
    const Layer *layer;
    i64 rows, tiles, passes, lows;
    const float *inputs, *lowered;
    float *out;
} Application;

/* Tasks go by block of rows, then by panel, then by tile. With few rows the time goes in reading the weight, so the
 * passes over one panel ask for the next between them. */
static void apply_to_tile(const void *job, i64 task) {
    const Application a = *(const Application *)job;
    const Layer *layer = a.layer;
    i64 pass = task % a.passes, p = task / a.passes % layer->panels, block = task / a.passes / layer->panels;
    i64 t = block * a.passes + pass;
    if (t >= a.tiles) return;
    i64 row = t * a.rows / a.tiles, rows = (t + 1) * a.rows / a.tiles - row, column = layer->spans[p].column;
    i64 line = PANEL * (layer->narrow ? 2 : 4), bytes = line * layer->depth;
    Tile tile = {
        .left = a.inputs + row * layer->depth,
        .row_step = layer->depth,
        .depth_step = 1,
        .depth = layer->depth,
        .panel = layer->weight + p * bytes,
        .start = layer->bias ? layer->bias + column : 0,
        .out = a.out + row * layer->width + column,
        .out_step = layer->width,
        .ahead = layer->weight + (p + 1) * bytes + pass * bytes / a.passes,
        .ahead_step = line / a.passes,
    };
    multiply_tile(&tile, rows, layer->spans[p].columns, layer->narrow);
    if (!a.lowered) return;
    tile.left = a.lowered + row * a.lows + layer->spans[p].low, tile.row_step = a.lows;
    tile.depth = layer->spans[p].rank;
    tile.panel = (const char *)(layer->up + p * layer->largest_rank * PANEL);
    tile.start = tile.out, tile.start_step = tile.out_step;
    tile.ahead = tile.panel + 4 * layer->largest_rank * PANEL, tile.ahead_step = 4 * PANEL;
    multiply_tile(&tile, rows, layer->spans[p].columns, 0);
}

/* inputs [rows, depth] -> out [rows, width]. With LoRA, `down` is its first factor, and fills `lowered`. */
void project(i64 threads, const Layer *layer, const Layer *down, i64 rows, const float *inputs, float *lowered,
             float *out) {
    if (!rows) return;
    if (down) project(threads, down, 0, rows, inputs, 0, lowered);
    i64 tiles = parts_of(rows, ROWS), blocks = parts_of(tiles, TILES_IN_BLOCK), passes = parts_of(tiles, blocks);
    Application job = {layer, rows, tiles, passes, down ? down->width : 0, inputs, lowered, out};
    i64 worth = tiles * ROWS * layer->width * layer->depth > WORTH_SHARING;
    share(worth ? threads : 1, blocks * layer->panels * passes, apply_to_tile, &job);
}

INLINE void fill_panel(float *panel, const char *right, i64 step, i64 depth, i64 columns, int narrow) {
    for (i64 k = 0; k < depth; k++, panel += PANEL, right += step) {
        for (int byte = 0; byte < PANEL * (narrow ? 2 : 4); byte += LINE) __builtin_prefetch(right + 16 * step + byte);
        if (columns < PANEL) memset(panel, 0, 4 * PANEL);
        if (!narrow) memcpy(panel, right, 4 * columns);
        else
            for (i64 c = 0; c < columns; c++) {
                uint32_t bits = (uint32_t)((const uint16_t *)right)[c] << 16;
                memcpy(panel + c, &bits, 4);
            }
    }
}

typedef struct {
    i64 rows, columns, depth, row_step, depth_step, right_step, narrow, add, tiles, blocks;
    const float *left;
    const char *right;
    float *out;
} Product;

/* A block of rows by a panel, which is made from `right` a part of its depth at a time. */
static void multiply_block(const void *job, i64 task) {
    const Product m = *(const Product *)job;
    i64 panels = parts_of(m.columns, PANEL), block = task / panels, column = task % panels * PANEL;
    i64 width = least(PANEL, m.columns - column), size = m.narrow ? 2 : 4, step = m.right_step * size;
    _Alignas(LINE) float panel[DEPTH_IN_BLOCK * PANEL];
    for (i64 k = 0; k < m.depth; k += DEPTH_IN_BLOCK) {
        i64 length = least(DEPTH_IN_BLOCK, m.depth - k);
        const char *source = m.right + k * step + column * size;
        if (width < PANEL) fill_panel(panel, source, step, length, width, m.narrow);
        else if (m.narrow) fill_panel(panel, source, step, length, PANEL, 1);
        else fill_panel(panel, source, step, length, PANEL, 0);
        for (i64 t = block * m.tiles / m.blocks; t < (block + 1) * m.tiles / m.blocks; t++) {
            i64 row = t * m.rows / m.tiles;
            float *out = m.out + row * m.columns + column;
            Tile tile = {
                .left = m.left + row * m.row_step + k * m.depth_step,
                .row_step = m.row_step,
                .depth_step = m.depth_step,
                .depth = length,
                .panel = (const char *)panel,
                .ahead = (const char *)panel,
                .start = m.add || k ? out : 0,
                .start_step = m.columns,
                .out = out,
                .out_step = m.columns,
            };
            multiply_tile(&tile, (t + 1) * m.rows / m.tiles - row, width, 0);
        }
    }
}

/* out [rows, columns] = left @ right, or += with `add`. `right` has dense rows, in bfloat16 if `narrow`. */
void multiply(i64 threads, i64 rows, i64 columns, i64 depth, const float *left, i64 row_step, i64 depth_step,
              const char *right, i64 right_step, i64 narrow, float *out, i64 add) {
    i64 tiles = parts_of(rows, ROWS), panels = parts_of(columns, PANEL), blocks = parts_of(tiles, 2 * TILES_IN_BLOCK);
    if (blocks * panels < threads) blocks = least(tiles, threads);
    Product job = {rows, columns, depth,  row_step, depth_step, right_step, narrow,
                   add,  tiles,   blocks, left,     right,      out};
    share(rows * columns * depth > WORTH_SHARING ? threads : 1, blocks * panels, multiply_block, &job);
}
