#pragma once
#include "vectors.h"

typedef struct {
    i64 queries, heads, groups, size, window; /* a window or a cap of 0 is none */
    double scale, cap;
    const i64 *order;                       /* the queries to answer, as they are given to lanes */
    const i64 *nodes, *parents, *positions; /* each query's node, and each node's parent (or -1) and position */
    Heads query, key, value;                /* by query, by node, by node */
} Problem;

void attend(i64 threads, const Problem *p, const Heads *key, const Heads *value, float *out, float *log_totals);
