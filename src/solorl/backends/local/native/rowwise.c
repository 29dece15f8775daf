/* The small operations of a decoder layer, each in one pass over its rows. */

#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if (rows > 32)") for (i64 row = 0; row < rows; row++)

INLINE float mean_product(const float *a, const float *b, i64 width) {
    floats sums = {0};
    float total = 0;
    for (i64 i = 0; i < width; i += LANES) sums += load(a + i, width - i) * load(b + i, width - i);
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total / width;
}

/* RMSNorm. Every tensor is dense [rows, width], but for the gain [width]. */
void normalize(i64 threads, i64 rows, i64 width, const float *inputs, const float *gain, double epsilon, float *out) {
    EACH_ROW {
        const float *x = inputs + row * width;
        float scale = 1 / __builtin_sqrtf(mean_product(x, x, width) + (float)epsilon), *y = out + row * width;
        for (i64 i = 0; i < width; i++) y[i] = x[i] * scale * gain[i];
    }
}

void normalize_backward(i64 threads, i64 rows, i64 width, const float *inputs, const float *gain, double epsilon,
                        const float *to_out, float *to_inputs) {
    EACH_ROW {
        const float *x = inputs + row * width;
        float scale = 1 / __builtin_sqrtf(mean_product(x, x, width) + (float)epsilon), *slope = to_inputs + row * width;
        for (i64 i = 0; i < width; i++) slope[i] = to_out[row * width + i] * gain[i];
        float along = mean_product(slope, x, width) * scale * scale;
        for (i64 i = 0; i < width; i++) slope[i] = (slope[i] - along * x[i]) * scale;
    }
}

/* silu(gate) * up. The rows of those two are `step` apart, and the other tensors are dense. */
void gate(i64 threads, i64 rows, i64 width, const float *gates, const float *ups, i64 step, float *out) {
    EACH_ROW for (i64 i = 0; i < width; i += LANES) {
        floats x = load(gates + row * step + i, width - i), up = load(ups + row * step + i, width - i);
        store(out + row * width + i, x / (1 + exponential(-x)) * up, width - i);
    }
}

void gate_backward(i64 threads, i64 rows, i64 width, const float *gates, const float *ups, i64 step, const float *to_out,
                   float *to_gates, float *to_ups) {
    EACH_ROW for (i64 i = 0; i < width; i += LANES) {
        floats x = load(gates + row * step + i, width - i), up = load(ups + row * step + i, width - i);
        floats sigmoid = 1 / (1 + exponential(-x)), slope = load(to_out + row * width + i, width - i) * sigmoid;
        store(to_gates + row * width + i, slope * up * (1 + x * (1 - sigmoid)), width - i);
        store(to_ups + row * width + i, slope * x, width - i);
    }
}

/* Rotary positions: coordinates i and i + turned / 2 of each head turn together, and those past `turned` stay.
 * cos and sin are [rows, turned], and out is dense. A `direction` of -1 turns back, which gives the gradient. */
void rotate(i64 threads, i64 rows, i64 heads, i64 size, const float *inputs, i64 row_step, i64 head_step, i64 turned,
            const float *cos, const float *sin, i64 direction, float *out) {
    EACH_ROW for (i64 head = 0, half = turned / 2; head < heads; head++) {
        const float *x = inputs + row * row_step + head * head_step;
        float *y = out + (row * heads + head) * size;
        for (i64 i = 0; i < half; i += LANES) {
            floats c = load(cos + row * turned + i, half - i), s = load(sin + row * turned + i, half - i) * (float)direction;
            floats first = load(x + i, half - i), second = load(x + half + i, half - i);
            store(y + i, first * c - second * s, half - i);
            store(y + half + i, second * c + first * s, half - i);
        }
        for (i64 i = turned; i < size; i++) y[i] = x[i];
    }
}
