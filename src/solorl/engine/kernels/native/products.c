/* Matrix products. The right factor is read a panel at a time, against a tile of up to ROWS rows of the left one.
 * Every sum runs in order of depth, so a result depends neither on the other rows nor on the number of threads. */

#include "products.h"

#include "squares.h"
#include "threads.h"

#define ROWS_IN_BLOCK 192
#define FLOATS_IN_BLOCK (ROWS_IN_BLOCK * DEEPEST_COPY) /* of the left factor: they stay in the cache as panels pass */
#define DEEPEST_COPY 512
#define PANELS_IN_TASK 32
#define ROWS_WORTH_WIDENING 60
#define WORTH_SHARING (1 << 18) /* multiplications */

const i64 lanes = LANES, has_pairs = HAS_PAIRS;
i64 has_squares;

__attribute__((constructor)) static void ask_for_squares(void) { has_squares = squares_allowed(); }

typedef struct {
    const float *data;
    i64 row_step, depth_step;
} Left;

INLINE floats depths_of(Left left, i64 row, i64 k, i64 count) {
    const float *source = left.data + row * left.row_step + k * left.depth_step;
    if (left.depth_step == 1 && count > 0) return load(source, count);
    floats values = {0};
    for (i64 i = 0; i < least(LANES, count); i++) values[i] = source[i * left.depth_step];
    return values;
}

static void copy_tile(float *tile, Left left, i64 rows, i64 depth, int pairs) {
    for (i64 k = 0; k < depth; k += LANES << pairs)
        for (i64 r = 0; r < rows; r++, tile += LANES) {
            const floats first = depths_of(left, r, k, depth - k);
            store(tile, pairs ? paired(first, depths_of(left, r, k + LANES, depth - k - LANES)) : first, LANES);
        }
}

/* The first `count` of LANES vectors that are `step` bytes apart, transposed. */
INLINE void read_transposed(words *square, const char *source, i64 step, i64 count) {
    UNROLLED(i, LANES) square[i] = (words)(i < count ? load(source + i * step, LANES) : splat(0));
    transpose(square);
}

/* Where the panel `p` of a factor has its depth `k`. */
INLINE const char *place_in(const Factor *f, i64 p, i64 k) {
    if (f->layout == IN_PANELS) return f->data + p * f->step + k * line_of(f->narrow);
    if (f->layout == IN_ROWS) return f->data + k * f->step + p * line_of(f->narrow);
    return f->data + k / PANEL * f->step + p * PANEL * line_of(f->narrow);
}

/* A part of a panel, as float32. */
static void copy_panel(floats (*copy)[2], const Factor *f, i64 p, i64 first, i64 depth) {
    const i64 columns = least(PANEL, f->columns - p * PANEL), line = line_of(f->narrow);
    const char *source = place_in(f, p, first);
    if (f->layout == IN_PANELS && f->narrow)
        for (i64 k = 0; k < depth; k++, source += line) {
            words bits = (words)load(source, LANES);
            copy[k][0] = low_half(bits), copy[k][1] = high_half(bits);
        }
    else if (f->layout == IN_PANELS) memcpy(copy, source, depth * line);
    else if (f->layout == IN_ROWS)
        for (i64 k = 0; k < depth; k++, source += f->step)
            UNROLLED(v, 2)
                copy[k][v] = columns > v * LANES ? load(source + v * sizeof(floats), columns - v * LANES) : splat(0);
    else
        for (i64 k = 0; k < depth; k += PANEL, source += f->step)
            for (int v = 0; v < 2; v++) {
                words square[LANES];
                read_transposed(square, source + v * LANES * line, line, columns - v * LANES);
                if (f->narrow) {
                    UNROLLED(i, LANES)
                        copy[k + i][v] = low_half(square[i]), copy[k + LANES + i][v] = high_half(square[i]);
                    continue;
                }
                UNROLLED(i, LANES) copy[k + i][v] = (floats)square[i];
                read_transposed(square, source + v * LANES * line + sizeof(floats), line, columns - v * LANES);
                UNROLLED(i, LANES) copy[k + LANES + i][v] = (floats)square[i];
            }
}

/* The same in pairs, with zeros up to a depth that PANEL divides. */
static void pair_panel(floats (*copy)[2], const Factor *f, i64 p, i64 first, i64 depth, Ahead ahead) {
    if (f->layout == TRANSPOSE_IN_PANELS && f->narrow) { /* its words are pairs already */
        const i64 columns = f->columns - p * PANEL, line = line_of(1);
        const char *source = place_in(f, p, first);
        for (i64 k = 0; k < depth; k += PANEL, source += f->step)
            for (int v = 0; v < 2; v++) {
                words square[LANES];
                read_transposed(square, source + v * LANES * line, line, columns - v * LANES);
                UNROLLED(i, LANES) copy[k / 2 + i][v] = (floats)square[i];
            }
        return;
    }
    if (f->layout == IN_PANELS && f->narrow && depth % PANEL == 0) {
        const words *source = (const words *)place_in(f, p, first);
        for (i64 k = 0; k < depth; k += PANEL)
            UNROLLED(i, LANES) {
                const words early = (words)load(source + k + i, LANES),
                            late = (words)load(source + k + LANES + i, LANES);
                copy[k / 2 + i][0] = low_halves(early, late), copy[k / 2 + i][1] = high_halves(early, late);
                __builtin_prefetch(ahead.from + (k + 2 * i) * ahead.step, 0, 2);
            }
        return;
    }
    copy_panel(copy, f, p, first, depth);
    memset(copy + depth, 0, (-depth & (PANEL - 1)) * sizeof *copy);
    for (i64 k = 0; k < depth; k += PANEL)
        UNROLLED(i, LANES)
            UNROLLED(v, 2) copy[k / 2 + i][v] = paired(copy[k + i][v], copy[k + LANES + i][v]);
}

/* The share of a part of a panel that one of `tiles` asks for. Together they ask for all of it, at an even pace. */
INLINE Ahead ahead_of(const Factor *f, i64 p, i64 k, i64 depth, i64 tile, i64 tiles) {
    const i64 line = line_of(f->narrow);
    if (f->layout == IN_PANELS) return (Ahead){place_in(f, p, k) + tile * depth * line / tiles, line / tiles};
    if (f->layout == IN_ROWS) return (Ahead){place_in(f, p, k) + least(tile * LINE, line - 1), f->step};
    return (Ahead){place_in(f, p, k + least(tile * PANEL, depth - 1)), parts_of(PANEL * line, depth)};
}

/* A block of rows by some panels. The pointers are to the block's first row, and to the factor's first column. */
typedef struct {
    Left left;
    i64 rows, first_panel, end_panel;
    const float *start;
    i64 start_step;
    float *out;
    i64 out_step;
} Block;

static void multiply_block(Block b, const Factor *f) {
    _Alignas(LINE) float left[FLOATS_IN_BLOCK + LANES * LANES];
    _Alignas(LINE) floats copy[DEEPEST_COPY][2];
    const int pairs = HAS_PAIRS && f->rounds, squares = pairs && has_squares;
    const i64 tiles = parts_of(b.rows, squares ? SQUARE_ROWS : ROWS);
    const int copied = squares || f->layout != IN_PANELS ||
                       (pairs ? !f->narrow || f->depth % PANEL : f->narrow && b.rows >= ROWS_WORTH_WIDENING);
    const int kind = pairs ? (copied ? PAIRS : NARROW_AS_PAIRS) : f->narrow && !copied ? NARROW : WIDE;
    i64 deepest = copied ? DEEPEST_COPY : (FLOATS_IN_BLOCK << pairs) / b.rows / PANEL * PANEL;
    if (f->layout == TRANSPOSE_IN_PANELS) deepest = least(deepest, PANEL * (tiles < 4 ? 4 : tiles));
    const i64 part = PANEL * parts_of(parts_of(f->depth, PANEL), parts_of(f->depth, deepest));
    i64 starts[ROWS_IN_BLOCK / ROWS + 1];
    for (i64 t = 0; t <= tiles; t++) starts[t] = squares ? least(t * SQUARE_ROWS, b.rows) : t * b.rows / tiles;
    if (squares) open_squares();
    for (i64 k = 0; k < f->depth; k += part, b.start = b.out, b.start_step = b.out_step) {
        const i64 depth = least(part, f->depth - k);
        for (i64 t = 0; t < tiles; t++) {
            Left source = b.left;
            source.data += starts[t] * source.row_step + k * source.depth_step;
            copy_tile(left + (starts[t] * part >> pairs), source, starts[t + 1] - starts[t], depth, pairs);
        }
        for (i64 p = b.first_panel; p < b.end_panel; p++) {
            const int last = p + 1 == b.end_panel, ends = last && k + part >= f->depth;
            const i64 next = last ? b.first_panel : p + 1, next_k = last ? k + part : k;
            /* Pairing a panel takes about as long as a tile on squares, so it asks for a share of the next one too. */
            const int shares = squares && f->layout == IN_PANELS && f->narrow && depth % PANEL == 0;
            const Ahead nothing = {(const char *)left, 0};
            if (copied && pairs)
                pair_panel(copy, f, p, k, depth,
                           shares && !ends ? ahead_of(f, next, next_k, depth, 0, tiles + 1) : nothing);
            else if (copied) copy_panel(copy, f, p, k, depth);
            for (i64 t = 0; t < tiles; t++) {
                Tile tile = {
                    .left = left + (starts[t] * part >> pairs),
                    .panel = copied ? (const char *)copy : place_in(f, p, k),
                    .words = pairs ? parts_of(depth, PANEL) * LANES : depth,
                    .start = b.start ? b.start + starts[t] * b.start_step + p * PANEL : 0,
                    .start_step = b.start_step,
                    .out = b.out + starts[t] * b.out_step + p * PANEL,
                    .out_step = b.out_step,
                    .ahead = ends ? nothing : ahead_of(f, next, next_k, depth, t + shares, tiles + shares),
                };
                for (i64 r = starts[t + 1]; t + 1 < tiles && r < starts[t + 2]; r++)
                    for (int column = 0; column < PANEL; column += LINE / 4)
                        __builtin_prefetch(b.out + r * b.out_step + p * PANEL + column, 1, 2);
                const i64 rows = starts[t + 1] - starts[t], columns = least(PANEL, f->columns - p * PANEL);
                if (squares) multiply_squares(&tile, rows, columns);
                else multiply_tile(&tile, rows, columns, kind);
            }
        }
    }
    if (squares) close_squares();
}

/* The members' products with `left`, side by side in `out`. Tasks go by block of rows, range of panels and member. */
typedef struct {
    const Linear *linear;
    Left left;
    const float *lowered;
    float *out;
    i64 rows, add, blocks, ranges;
} Product;

static void multiply_task(const void *job, i64 task) {
    const Product m = *(const Product *)job;
    const Member *member = m.linear->members + task % m.linear->count;
    const i64 range = task / m.linear->count % m.ranges, block = task / m.linear->count / m.ranges;
    const i64 row = block * m.rows / m.blocks, panels = parts_of(member->weight.columns, PANEL),
              width = m.linear->width;
    float *out = m.out + row * width + member->column;
    Block b = {
        .left = {m.left.data + row * m.left.row_step, m.left.row_step, m.left.depth_step},
        .rows = (block + 1) * m.rows / m.blocks - row,
        .first_panel = range * panels / m.ranges,
        .end_panel = (range + 1) * panels / m.ranges,
        .start = m.add ? out : member->bias,
        .start_step = m.add ? width : 0,
        .out = out,
        .out_step = width,
    };
    if (b.first_panel == b.end_panel) return;
    multiply_block(b, &member->weight);
    if (!m.lowered) return;
    const i64 lows = m.linear->down.columns;
    b.left = (Left){m.lowered + row * lows + member->low, lows, 1}, b.start = out, b.start_step = width;
    multiply_block(b, &member->up);
}

static void run(i64 threads, Product job) {
    const Factor *first = &job.linear->members->weight;
    const i64 panels = parts_of(first->columns, PANEL), whole = parts_of(job.rows, ROWS) * ROWS;
    if (!job.rows || !panels) return;
    if (whole * job.linear->width * first->depth <= WORTH_SHARING) threads = 1;
    /* Squares would wait on the weights. Pairs take half the room, so twice the rows fit. */
    const int squares = has_squares && first->rounds;
    job.blocks = parts_of(job.rows, ROWS_IN_BLOCK << squares), job.ranges = parts_of(panels, PANELS_IN_TASK);
    /* As many tasks for each thread. Few rows wait on the weights, so there it is the panels that are shared out. */
    if (job.blocks >= threads || panels < threads)
        job.blocks = least(whole / ROWS, parts_of(job.blocks, threads) * threads);
    else job.ranges = parts_of(job.ranges, threads) * threads;
    share(threads, job.blocks * job.ranges * job.linear->count, multiply_task, &job);
}

/* out [rows, columns] = left @ right, or += with `add`. */
void multiply(i64 threads, i64 rows, const float *left, i64 row_step, i64 depth_step, const Factor *right, float *out,
              i64 add) {
    Linear linear = {.width = right->columns, .count = 1, .members = &(Member){.weight = *right}};
    run(threads,
        (Product){.linear = &linear, .left = {left, row_step, depth_step}, .out = out, .rows = rows, .add = add});
}

/* inputs [rows, depth] -> out [rows, width]. LoRA's first factors fill `lowered`. */
void project(i64 threads, const Linear *linear, i64 rows, const float *inputs, float *lowered, float *out) {
    const i64 depth = linear->members->weight.depth;
    if (linear->down.columns) multiply(threads, rows, inputs, depth, 1, &linear->down, lowered, 0);
    else lowered = 0;
    run(threads, (Product){.linear = linear, .left = {inputs, depth, 1}, .lowered = lowered, .out = out, .rows = rows});
}

typedef struct {
    const Factor *packed;
    const char *weight;
    i64 row_step;
} Packing;

static void pack_panel(const void *job, i64 p) {
    const Packing g = *(const Packing *)job;
    const Factor *f = g.packed;
    const i64 size = f->narrow ? 2 : 4, rows = least(PANEL, f->columns - p * PANEL), count = sizeof(floats) / size;
    for (i64 k = 0; k < f->depth; k += count) {
        const i64 depth = least(count, f->depth - k);
        words halves[2][LANES] = {0};
        for (i64 r = 0; r < rows; r++) {
            const char *source = g.weight + ((p * PANEL + r) * g.row_step + k) * size;
            if (depth == count) halves[r / LANES][r % LANES] = (words)load(source, LANES);
            else memcpy(&halves[r / LANES][r % LANES], source, depth * size);
        }
        transpose(halves[0]), transpose(halves[1]);
        words lines[LANES][2];
        for (int i = 0; i < LANES; i++) {
            words first = halves[0][i], second = halves[1][i];
            lines[i][0] = f->narrow ? (first & 0xffff) | second << 16 : first;
            lines[i][1] = f->narrow ? first >> 16 | (second & 0xffff0000) : second;
        }
        memcpy((char *)place_in(f, p, k), lines, depth * line_of(f->narrow));
    }
}

/* Fill the panels of `packed` from its transpose `weight` [columns, depth], which has the same type. */
void pack(i64 threads, const Factor *packed, const char *weight, i64 row_step) {
    share(packed->columns * packed->depth > WORTH_SHARING ? threads : 1, parts_of(packed->columns, PANEL), pack_panel,
          &(Packing){packed, weight, row_step});
}
