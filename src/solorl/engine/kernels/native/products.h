#pragma once
#include "vectors.h"

#define PANEL (2 * LANES)

/* How the right factor [depth, columns] of a product lies in memory. A panel is PANEL of its columns, [depth, PANEL].
 * In a narrow panel, each word holds the bfloat16 weights of two columns that are LANES apart. */
enum { IN_PANELS, TRANSPOSE_IN_PANELS, IN_ROWS };

typedef struct {
    const char *data;
    i64 layout, narrow, depth, columns;
    i64 rounds; /* both factors to bfloat16, if this processor has instructions for their products */
    i64 step;   /* bytes from one panel to the next, or from one row */
} Factor;

/* One of several linear layers that read the same input. With LoRA, `up` multiplies `lowered` from the column `low`. */
typedef struct {
    Factor weight, up;
    const float *bias;
    i64 column, low;
} Member;

typedef struct {
    i64 width, count;
    const Member *members;
    Factor down; /* the members' first LoRA factors side by side, or no columns */
} Linear;

void project(i64 threads, const Linear *linear, i64 rows, const float *inputs, float *lowered, float *out);
