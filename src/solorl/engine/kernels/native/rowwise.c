/* The small operations of a decoder layer, each in one pass over its rows. Tensors are dense unless a step is given. */

#include "rowwise.h"

#include "threads.h"

#define ROWS_IN_TASK 4
#define EACH_ROW(job, task) for (i64 row = task * ROWS_IN_TASK; row < least(job.rows, (task + 1) * ROWS_IN_TASK); row++)

INLINE float mean_product(const float *a, const float *b, i64 width) {
    floats sums = {0};
    float total = 0;
    for (i64 i = 0; i < width; i += LANES) sums += load(a + i, width - i) * load(b + i, width - i);
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total / width;
}

typedef struct {
    i64 rows, width;
    const float *inputs, *gain;
    float epsilon;
    const float *to_out;
    float *result;
} Norm;

static void normalize_rows(const void *job, i64 task) {
    const Norm n = *(const Norm *)job;
    EACH_ROW(n, task) {
        const float *x = n.inputs + row * n.width;
        float scale = 1 / __builtin_sqrtf(mean_product(x, x, n.width) + n.epsilon), *y = n.result + row * n.width;
        if (!n.to_out) {
            for (i64 i = 0; i < n.width; i++) y[i] = x[i] * scale * n.gain[i];
            continue;
        }
        for (i64 i = 0; i < n.width; i++) y[i] = n.to_out[row * n.width + i] * n.gain[i];
        float along = mean_product(y, x, n.width) * scale * scale;
        for (i64 i = 0; i < n.width; i++) y[i] = (y[i] - along * x[i]) * scale;
    }
}

/* RMSNorm. Given its output's gradient `to_out`, the result is the inputs' gradient. */
void normalize(i64 threads, i64 rows, i64 width, const float *inputs, const float *gain, double epsilon,
               const float *to_out, float *result) {
    Norm job = {rows, width, inputs, gain, epsilon, to_out, result};
    share(threads, parts_of(rows, ROWS_IN_TASK), normalize_rows, &job);
}

typedef struct {
    i64 rows, width;
    const float *gates, *ups;
    i64 step;
    float linear, cubic;
    const float *to_out;
    float *result, *to_ups;
} Gate;

static void gate_rows(const void *job, i64 task) {
    const Gate g = *(const Gate *)job;
    EACH_ROW(g, task)
        for (i64 i = 0; i < g.width; i += LANES) {
            i64 left = g.width - i, place = row * g.width + i;
            floats x = load(g.gates + row * g.step + i, left), up = load(g.ups + row * g.step + i, left);
            floats bend = g.cubic * x * x, sigmoid = 1 / (1 + exponential(-x * (g.linear + bend)));
            if (!g.to_out) {
                store(g.result + place, x * sigmoid * up, left);
                continue;
            }
            floats slope = load(g.to_out + place, left) * sigmoid;
            store(g.result + place, slope * up * (1 + x * (g.linear + 3 * bend) * (1 - sigmoid)), left);
            store(g.to_ups + place, slope * x, left);
        }
}

/* x * sigmoid(linear * x + cubic * x^3) * ups, for x in `gates`. The rows of both are `step` apart. Given `to_out`, the
 * result is the gates' gradient. */
void gate(i64 threads, i64 rows, i64 width, const float *gates, const float *ups, i64 step, double linear, double cubic,
          const float *to_out, float *result, float *to_ups) {
    Gate job = {rows, width, gates, ups, step, linear, cubic, to_out, result, to_ups};
    share(threads, parts_of(rows, ROWS_IN_TASK), gate_rows, &job);
}

typedef struct {
    i64 rows, heads, size, turned, direction;
    Heads inputs;
    const float *cos, *sin;
    float *out;
} Rotation;

static void rotate_rows(const void *job, i64 task) {
    const Rotation r = *(const Rotation *)job;
    EACH_ROW(r, task)
        for (i64 head = 0, half = r.turned / 2; head < r.heads; head++) {
            const float *x = head_at(r.inputs, row, head);
            float *y = r.out + (row * r.heads + head) * r.size;
            for (i64 i = 0; i < half; i += LANES) {
                floats cos = load(r.cos + row * r.turned + i, half - i);
                floats sin = load(r.sin + row * r.turned + i, half - i) * (float)r.direction;
                floats first = load(x + i, half - i), second = load(x + half + i, half - i);
                store(y + i, first * cos - second * sin, half - i);
                store(y + half + i, second * cos + first * sin, half - i);
            }
            for (i64 i = r.turned; i < r.size; i++) y[i] = x[i];
        }
}

/* Rotary positions: coordinates i and i + turned / 2 of each head turn together, and those past `turned` stay.
 * cos and sin are [rows, turned]. A `direction` of -1 turns back, which gives the gradient. */
void rotate(i64 threads, i64 rows, i64 heads, i64 size, float *inputs, i64 row_step, i64 head_step, i64 turned,
            const float *cos, const float *sin, i64 direction, float *out) {
    Rotation job = {rows, heads, size, turned, direction, {inputs, row_step, head_step}, cos, sin, out};
    share(threads, parts_of(rows, ROWS_IN_TASK), rotate_rows, &job);
}

typedef struct {
    i64 rows, width;
    const float *first, *second;
    float *out;
} Sum;

static void add_rows(const void *job, i64 task) {
    const Sum s = *(const Sum *)job;
    EACH_ROW(s, task)
        for (i64 i = row * s.width, end = i + s.width; i < end; i += LANES)
            store(s.out + i, load(s.first + i, end - i) + load(s.second + i, end - i), end - i);
}

void add(i64 threads, i64 rows, i64 width, const float *first, const float *second, float *out) {
    share(threads, parts_of(rows, ROWS_IN_TASK), add_rows, &(Sum){rows, width, first, second, out});
}
