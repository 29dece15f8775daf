#pragma once
#include "vectors.h"

void normalize(i64 threads, i64 rows, i64 width, const float *inputs, const float *gain, double epsilon,
               const float *to_out, float *result);
void gate(i64 threads, i64 rows, i64 width, const float *gates, const float *ups, i64 step, double linear, double cubic,
          const float *to_out, float *result, float *to_ups);
void rotate(i64 threads, i64 rows, i64 heads, i64 size, float *inputs, i64 row_step, i64 head_step, i64 turned,
            const float *cos, const float *sin, i64 direction, float *out);
void add(i64 threads, i64 rows, i64 width, const float *first, const float *second, float *out);
