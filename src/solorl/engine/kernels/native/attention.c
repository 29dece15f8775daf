/* Attention over a token tree. A query finds its keys by following parents, so there is no mask and no copy of a key.
 *
 * Each lane of a vector is one head of one query. The lanes of a walk read the same head of the keys, and a key that
 * several of them see is read once. The softmax is put together a chunk of keys at a time. Chunks end at fixed
 * positions, so a query's result does not depend on the queries beside it. */

#include "attention.h"

#include "threads.h"

#define MOST_VECTORS 2 /* in a walk */
#define MOST_LANES (MOST_VECTORS * LANES)
#define LEVELS 32 /* positions in a chunk */
#define CHUNK (LEVELS * MOST_LANES)
#define STRIP 8 /* It must divide a head's size. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define IN_FLIGHT(vectors) STRIP /* sums of each vector */
#else
#define IN_FLIGHT(vectors) (STRIP / (vectors))
#endif

/* The lanes' way to the root. Lanes that have reached the same node go on as one run. */
typedef struct {
    int lanes, runs, count; /* `count` keys are in the chunk, a multiple of STRIP */
    i64 group, level, query[MOST_LANES], head[MOST_LANES], position[MOST_LANES], run_node[MOST_LANES], key[CHUNK];
    uint32_t run_lanes[MOST_LANES], seen_by[CHUNK];
} Walk;

static void begin(Walk *walk, const Problem *p, i64 group, i64 number, int vectors) {
    i64 sharing = p->heads / p->groups, first = number * vectors * LANES;
    walk->lanes = least(vectors * LANES, p->queries * sharing - first);
    walk->runs = 0, walk->level = 0, walk->group = group;
    for (int lane = 0; lane < walk->lanes; lane++) {
        walk->query[lane] = p->order[(first + lane) / sharing];
        walk->head[lane] = group * sharing + (first + lane) % sharing;
        i64 node = p->nodes[walk->query[lane]];
        walk->position[lane] = p->positions[node];
        if (walk->position[lane] > walk->level) walk->level = walk->position[lane];
        if (!walk->runs || walk->run_node[walk->runs - 1] != node)
            walk->run_node[walk->runs] = node, walk->run_lanes[walk->runs++] = 0;
        walk->run_lanes[walk->runs - 1] |= 1u << lane;
    }
}

/* Collect the next keys, the latest first. Returns whether the walk went on. */
static int next_chunk(Walk *walk, const Problem *p) {
    if (!walk->runs) return 0;
    int count = 0;
    for (i64 lowest = walk->level / LEVELS * LEVELS; walk->runs && walk->level >= lowest; walk->level--) {
        uint32_t in_window = ~0u;
        for (int lane = 0; p->window && lane < walk->lanes; lane++)
            if (walk->position[lane] - walk->level >= p->window) in_window &= ~(1u << lane);
        int runs = 0;
        for (int run = 0; run < walk->runs; run++) {
            i64 node = walk->run_node[run];
            uint32_t lanes = walk->run_lanes[run] & in_window;
            if (lanes && p->positions[node] == walk->level)
                walk->key[count] = node, walk->seen_by[count++] = lanes, node = p->parents[node];
            if (!lanes || node < 0) continue;
            if (runs && walk->run_node[runs - 1] == node) walk->run_lanes[runs - 1] |= lanes;
            else walk->run_node[runs] = node, walk->run_lanes[runs++] = lanes;
        }
        walk->runs = runs;
    }
    for (; count % STRIP; count++) walk->key[count] = walk->key[count - 1], walk->seen_by[count] = 0;
    walk->count = count;
    return 1;
}

INLINE ints sees(const Walk *walk, int key, int vector) {
    words lanes;
    UNROLLED(lane, LANES) lanes[lane] = 1u << (vector * LANES + lane);
    return (lanes & walk->seen_by[key]) != 0;
}

/* Arrays of lanes are [coordinates or keys, vectors]. lanes[d] holds coordinate d of every lane's head. */
static void read_lanes(floats *lanes, const Walk *walk, Heads heads, i64 size, float scale, int vectors) {
    for (int v = 0; v < vectors; v++)
        for (i64 d = 0; d < size; d += LANES) {
            words square[LANES] = {0};
            for (int lane = v * LANES; lane < least(walk->lanes, (v + 1) * LANES); lane++)
                square[lane % LANES] = (words)load(head_at(heads, walk->query[lane], walk->head[lane]) + d, size - d);
            transpose(square);
            for (i64 i = 0; i < least(LANES, size - d); i++) lanes[(d + i) * vectors + v] = (floats)square[i] * scale;
        }
}

static void write_lanes(Heads heads, const Walk *walk, const floats *lanes, i64 size, const floats *scale,
                        int vectors) {
    for (int v = 0; v < vectors; v++)
        for (i64 d = 0; d < size; d += LANES) {
            words square[LANES] = {0};
            for (i64 i = 0; i < least(LANES, size - d); i++)
                square[i] = (words)(lanes[(d + i) * vectors + v] * scale[v]);
            transpose(square);
            for (int lane = v * LANES; lane < least(walk->lanes, (v + 1) * LANES); lane++)
                store(head_at(heads, walk->query[lane], walk->head[lane]) + d, (floats)square[lane % LANES], size - d);
        }
}

/* products[j] = each lane's dot product with key j's row of `rows`. That of `soon` is asked for on the way. */
INLINE void dot(floats *products, const Walk *walk, const floats *lanes, Heads rows, Heads soon, i64 size,
                const int vectors) {
    const int strip = IN_FLIGHT(vectors);
    for (int first = 0; first < walk->count; first += strip) {
        floats sums[STRIP][MOST_VECTORS] = {0};
        const float *row[STRIP], *next[STRIP], *other[STRIP];
        UNROLLED(j, strip) {
            row[j] = head_at(rows, walk->key[first + j], walk->group);
            next[j] = head_at(rows, walk->key[least(first + strip + j, walk->count - 1)], walk->group);
            other[j] = head_at(soon, walk->key[first + j], walk->group);
        }
        for (i64 d = 0; d < size; d += STRIP) {
            const float *const *wanted = d & STRIP ? other : next;
            UNROLLED(j, strip) __builtin_prefetch(wanted[j] + (d & ~STRIP));
            UNROLLED(i, STRIP)
                UNROLLED(j, strip)
                    UNROLLED(v, vectors) sums[j][v] += lanes[(d + i) * vectors + v] * row[j][d + i];
        }
        UNROLLED(j, strip)
            UNROLLED(v, vectors) products[(first + j) * vectors + v] = sums[j][v];
    }
}

/* lanes = kept * lanes + the keys' rows, weighted. */
INLINE void gather(floats *lanes, const floats *kept, const Walk *walk, const floats *weights, Heads rows, i64 size,
                   const int vectors) {
    const int strip = IN_FLIGHT(vectors);
    const float *row[CHUNK];
    /* So many rows stay in the nearest cache while their coordinates pass. */
    for (int first = 0; first < walk->count; first += 64) {
        const int end = least(walk->count, first + 64);
        for (int j = first; j < end; j++) row[j] = head_at(rows, walk->key[j], walk->group);
        for (i64 d = 0; d < size; d += strip) {
            floats sums[STRIP][MOST_VECTORS];
            UNROLLED(i, strip)
                UNROLLED(v, vectors) sums[i][v] = lanes[(d + i) * vectors + v] * (first ? splat(1) : kept[v]);
            for (int j = first; j < end; j++)
                UNROLLED(i, strip)
                    UNROLLED(v, vectors) sums[i][v] += weights[j * vectors + v] * row[j][d + i];
            UNROLLED(i, strip)
                UNROLLED(v, vectors) lanes[(d + i) * vectors + v] = sums[i][v];
        }
    }
}

/* own[lane] is that lane's row of `heads`, in `width` whole vectors, an even number. */
static void read_rows(floats *own, const Walk *walk, Heads heads, i64 size, i64 width, float scale) {
    memset(own, 0, walk->lanes * width * sizeof *own);
    for (int lane = 0; lane < walk->lanes; lane++)
        for (i64 d = 0; d < size; d += LANES)
            own[lane * width + d / LANES] =
                scale * load(head_at(heads, walk->query[lane], walk->head[lane]) + d, size - d);
}

/* Each key's row of `rows` += the lanes' `own` rows, weighted. */
static void scatter(Heads rows, const Walk *walk, const floats *weights, const floats *own, i64 size, i64 width) {
    const int strip = IN_FLIGHT(2);
    for (int first = 0; first < walk->count; first += strip)
        for (i64 d = 0; d < size; d += 2 * LANES) {
            floats sums[STRIP][2] = {0};
            const float *weight = (const float *)(weights + first * MOST_VECTORS);
            UNROLLED(j, strip)
                for (int i = 0; i < 2 * LANES; i += LINE / 4)
                    __builtin_prefetch(head_at(rows, walk->key[first + j], walk->group) + d + i, 1);
            for (int lane = 0; lane < walk->lanes; lane++)
                UNROLLED(j, strip)
                    UNROLLED(v, 2) sums[j][v] += weight[j * MOST_LANES + lane] * own[lane * width + d / LANES + v];
            UNROLLED(j, strip) {
                float *row = head_at(rows, walk->key[first + j], walk->group) + d;
                UNROLLED(v, 2) {
                    const i64 rest = size - d - v * LANES;
                    if (rest > 0) store(row + v * LANES, load(row + v * LANES, rest) + sums[j][v], rest);
                }
            }
        }
}

INLINE floats capped(floats score, float cap) {
    return cap ? cap - 2 * cap / (exponential(score * (2 / cap)) + 1) : score;
}

INLINE Heads dense(const float *data, i64 heads, i64 size) { return (Heads){(float *)data, heads * size, size}; }

INLINE i64 walks_of(const Problem *p, int vectors) {
    return parts_of(p->queries * (p->heads / p->groups), vectors * LANES);
}

typedef struct {
    const Problem *problem;
    const Heads *key, *value;
    float *out, *log_totals;
} Forward;

INLINE void attend_walk(const Forward f, i64 task, const int vectors) {
    const Problem *p = f.problem;
    const float cap = p->cap;
    Walk walk;
    floats query[p->size * vectors], sums[p->size * vectors], weights[CHUNK * MOST_VECTORS];
    floats largest[MOST_VECTORS], total[MOST_VECTORS] = {0}, kept[MOST_VECTORS];
    UNROLLED(v, vectors) largest[v] = splat(-1e30f);
    begin(&walk, p, task / walks_of(p, vectors), task % walks_of(p, vectors), vectors);
    read_lanes(query, &walk, p->query, p->size, p->scale, vectors);
    memset(sums, 0, sizeof sums);
    while (next_chunk(&walk, p)) {
        dot(weights, &walk, query, p->key, p->value, p->size, vectors);
        UNROLLED(v, vectors) {
            floats before = largest[v], most = before, added = {0}, *weight = weights + v;
            for (int j = 0; j < walk.count; j++) {
                floats score = weight[j * vectors] = capped(weight[j * vectors], cap);
                most = where(sees(&walk, j, v) & (score > most), score, most);
            }
            for (int j = 0; j < walk.count; j++)
                added += weight[j * vectors] =
                    where(sees(&walk, j, v), exponential(weight[j * vectors] - most), splat(0));
            /* Exactly 0 where it is negligible, or repeated scaling would end in subnormal sums. */
            kept[v] = where(before - most < -60.f, splat(0), exponential(before - most));
            total[v] = kept[v] * total[v] + added, largest[v] = most;
        }
        gather(sums, kept, &walk, weights, p->value, p->size, vectors);
    }
    UNROLLED(v, vectors) kept[v] = 1 / total[v];
    write_lanes(dense(f.out, p->heads, p->size), &walk, sums, p->size, kept, vectors);
    for (int lane = 0; f.log_totals && lane < walk.lanes; lane++)
        f.log_totals[walk.query[lane] * p->heads + walk.head[lane]] =
            largest[lane / LANES][lane % LANES] + __builtin_logf(total[lane / LANES][lane % LANES]);
}

static void attend_narrow(const void *job, i64 task) { attend_walk(*(const Forward *)job, task, 1); }
static void attend_wide(const void *job, i64 task) { attend_walk(*(const Forward *)job, task, MOST_VECTORS); }

static void store_group(const void *job, i64 group) {
    const Forward f = *(const Forward *)job;
    const Problem *p = f.problem;
    for (i64 query = 0; query < p->queries; query++) {
        memcpy(head_at(p->key, p->nodes[query], group), head_at(*f.key, query, group), 4 * p->size);
        memcpy(head_at(p->value, p->nodes[query], group), head_at(*f.value, query, group), 4 * p->size);
    }
}

/* out [queries, heads, size], and if wanted the log of each softmax's total [queries, heads].
 * The queries' own keys and values, if given by query, are first stored at their nodes. */
void attend(i64 threads, const Problem *p, const Heads *key, const Heads *value, float *out, float *log_totals) {
    const Forward job = {p, key, value, out, log_totals};
    if (p->queries * p->heads * p->size <= 512) threads = 1;
    if (key) share(threads, p->groups, store_group, &job);
    /* A wide walk pays where its queries follow one another, and so see nearly the same keys. */
    i64 following = 0;
    for (i64 i = 1; i < p->queries; i++) following += p->parents[p->nodes[p->order[i]]] == p->nodes[p->order[i - 1]];
    const int wide = 4 * following > 3 * p->queries;
    share(threads, p->groups * walks_of(p, wide ? MOST_VECTORS : 1), wide ? attend_wide : attend_narrow, &job);
}

typedef struct {
    const Problem *problem;
    const float *log_totals;
    i64 parts;
    Heads out, to_out, to_query, to_key, to_value;
} Backward;

static void attend_walk_backward(const Problem *p, i64 group, i64 number, const Backward *g) {
    const int vectors = MOST_VECTORS;
    const i64 size = p->size, width = 2 * parts_of(size, 2 * LANES);
    const float cap = p->cap;
    Walk walk;
    floats query[size * vectors], to_out[size * vectors], sums[size * vectors];
    floats query_rows[MOST_LANES * width], to_out_rows[MOST_LANES * width];
    floats weights[CHUNK * MOST_VECTORS], slopes[CHUNK * MOST_VECTORS];
    floats mean[MOST_VECTORS] = {0}, log_total[MOST_VECTORS] = {0}, factor[MOST_VECTORS];
    begin(&walk, p, group, number, vectors);
    read_lanes(query, &walk, p->query, size, p->scale, vectors);
    read_lanes(to_out, &walk, g->to_out, size, 1, vectors);
    read_lanes(sums, &walk, g->out, size, 1, vectors);
    read_rows(query_rows, &walk, p->query, size, width, p->scale);
    read_rows(to_out_rows, &walk, g->to_out, size, width, 1);
    for (i64 i = 0; i < size * vectors; i++) mean[i % vectors] += sums[i] * to_out[i], sums[i] = splat(0);
    for (int lane = 0; lane < walk.lanes; lane++)
        log_total[lane / LANES][lane % LANES] = g->log_totals[walk.query[lane] * p->heads + walk.head[lane]];
    UNROLLED(v, vectors) factor[v] = splat(1);
    while (next_chunk(&walk, p)) {
        dot(weights, &walk, query, p->key, p->value, size, vectors);
        dot(slopes, &walk, to_out, p->value, p->value, size, vectors);
        for (int j = 0; j < walk.count; j++)
            UNROLLED(v, vectors) {
                const int i = j * vectors + v;
                floats score = capped(weights[i], cap);
                weights[i] = where(sees(&walk, j, v), exponential(score - log_total[v]), splat(0));
                slopes[i] = weights[i] * (slopes[i] - mean[v]);
                if (cap) slopes[i] *= 1 - score * score / (cap * cap);
            }
        gather(sums, factor, &walk, slopes, p->key, size, vectors);
        scatter(g->to_key, &walk, slopes, query_rows, size, width);
        scatter(g->to_value, &walk, weights, to_out_rows, size, width);
    }
    UNROLLED(v, vectors) factor[v] = splat(p->scale);
    write_lanes(g->to_query, &walk, sums, size, factor, vectors);
}

static void attend_part_backward(const void *job, i64 task) {
    Backward g = *(const Backward *)job;
    const Problem *p = g.problem;
    i64 part = task % g.parts, offset = part * 2 * p->queries * p->groups * p->size;
    g.to_key.data += offset, g.to_value.data += offset;
    for (i64 number = part; number < walks_of(p, MOST_VECTORS); number += g.parts)
        attend_walk_backward(p, task / g.parts, number, &g);
}

/* For queries that are all the nodes. `to_states` [parts, groups, nodes, 2, size] starts at zero. Each part takes a
 * fixed share of the queries, so that no two threads add to one number and the order of the sums never changes. */
void attend_backward(i64 threads, const Problem *p, const float *out, const float *log_totals, const float *to_out,
                     float *to_query, float *to_states, i64 parts) {
    Backward job = {
        p,
        log_totals,
        parts,
        dense(out, p->heads, p->size),
        dense(to_out, p->heads, p->size),
        dense(to_query, p->heads, p->size),
        {to_states, 2 * p->size, 2 * p->size * p->queries},
        {to_states + p->size, 2 * p->size, 2 * p->size * p->queries},
    };
    share(threads, p->groups * parts, attend_part_backward, &job);
}
