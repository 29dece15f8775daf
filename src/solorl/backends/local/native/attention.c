/* Attention over a token tree. A query finds its keys by following parents, so there is no mask and no copy of a key.
 *
 * Each lane of a vector is one head of one query. The lanes of a vector read the same head of the keys, and a key that
 * several of them see is read once. The softmax is put together a chunk of keys at a time. */

#include "team.h"

#define CHUNK 64
#define STRIP 8 /* sums in flight. It divides CHUNK, and must divide a head's size. */

typedef struct {
    i64 queries, heads, groups, size, window; /* a window or a cap of 0 is none */
    double scale, cap;
    const i64 *order;                       /* in which queries are given to lanes */
    const i64 *nodes, *parents, *positions; /* each query's node, and each node's parent (or -1) and position */
    Heads query, key, value;                /* by query, by node, by node */
} Problem;

/* The lanes' way to the root. Lanes that have reached the same node go on as one run. */
typedef struct {
    int lanes, runs, count; /* `count` keys are in the chunk, a multiple of STRIP */
    i64 group, level, query[LANES], head[LANES], position[LANES], run_node[LANES], key[CHUNK];
    uint32_t run_lanes[LANES], seen_by[CHUNK];
} Walk;

static void begin(Walk *walk, const Problem *p, i64 group, i64 vector) {
    i64 sharing = p->heads / p->groups, first = vector * LANES;
    walk->lanes = least(LANES, p->queries * sharing - first), walk->runs = 0, walk->level = 0, walk->group = group;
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

/* Collect the next keys, the latest first. Returns how many. */
static int next_chunk(Walk *walk, const Problem *p) {
    int count = 0;
    for (; walk->runs && count + walk->runs <= CHUNK; walk->level--) {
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
    return walk->count = count;
}

INLINE ints sees(const Walk *walk, int key) {
    words lanes;
    UNROLLED(lane, LANES) lanes[lane] = 1u << lane;
    return (lanes & walk->seen_by[key]) != 0;
}

/* lanes[d] holds coordinate d of every lane's head. */
static void read_lanes(floats *lanes, const Walk *walk, Heads heads, i64 size, float scale) {
    memset(lanes, 0, size * sizeof *lanes);
    for (int lane = 0; lane < walk->lanes; lane++) {
        const float *row = head_at(heads, walk->query[lane], walk->head[lane]);
        for (i64 d = 0; d < size; d++) lanes[d][lane] = row[d] * scale;
    }
}

static void write_lanes(Heads heads, const Walk *walk, floats *lanes, i64 size, floats scale) {
    for (i64 d = 0; d < size; d++) lanes[d] *= scale;
    for (int lane = 0; lane < walk->lanes; lane++) {
        float *row = head_at(heads, walk->query[lane], walk->head[lane]);
        for (i64 d = 0; d < size; d++) row[d] = lanes[d][lane];
    }
}

/* products[j] = each lane's dot product with key j's row of `rows`. That of `soon` is asked for on the way. */
static void dot(floats *products, const Walk *walk, const floats *lanes, Heads rows, Heads soon, i64 size) {
    for (int first = 0; first < walk->count; first += STRIP) {
        floats sums[STRIP] = {0};
        const float *row[STRIP];
        UNROLLED(j, STRIP) {
            row[j] = head_at(rows, walk->key[first + j], walk->group);
            const float *next = head_at(rows, walk->key[least(first + STRIP + j, walk->count - 1)], walk->group);
            const float *other = head_at(soon, walk->key[first + j], walk->group);
            for (i64 d = 0; soon.data && d < size; d += LINE / 4)
                __builtin_prefetch(next + d), __builtin_prefetch(other + d);
        }
        for (i64 d = 0; d < size; d += STRIP)
            UNROLLED(i, STRIP)
                UNROLLED(j, STRIP) sums[j] += lanes[d + i] * row[j][d + i];
        UNROLLED(j, STRIP) products[first + j] = sums[j];
    }
}

/* lanes = kept * lanes + the keys' rows, weighted. */
static void gather(floats *lanes, floats kept, const Walk *walk, const floats *weights, Heads rows, i64 size) {
    const float *row[CHUNK];
    for (int j = 0; j < walk->count; j++) row[j] = head_at(rows, walk->key[j], walk->group);
    for (i64 d = 0; d < size; d += STRIP) {
        floats sums[STRIP] = {0};
        for (int j = 0; j < walk->count; j++)
            UNROLLED(i, STRIP) sums[i] += weights[j] * row[j][d + i];
        UNROLLED(i, STRIP) lanes[d + i] = kept * lanes[d + i] + sums[i];
    }
}

/* Each key's row of `rows` += the lanes' own rows of `heads`, weighted. */
static void scatter(Heads rows, const Walk *walk, const floats *weights, Heads heads, i64 size, float scale) {
    for (i64 d = 0; d < size; d += LANES) {
        floats own[LANES] = {0};
        for (int lane = 0; lane < walk->lanes; lane++)
            own[lane] = scale * load(head_at(heads, walk->query[lane], walk->head[lane]) + d, size - d);
        for (int first = 0; first < walk->count; first += STRIP) {
            floats sums[STRIP] = {0};
            const float *weight = (const float *)(weights + first);
            for (int lane = 0; lane < LANES; lane++)
                UNROLLED(j, STRIP) sums[j] += weight[j * LANES + lane] * own[lane];
            UNROLLED(j, STRIP) {
                float *row = head_at(rows, walk->key[first + j], walk->group) + d;
                store(row, load(row, size - d) + sums[j], size - d);
            }
        }
    }
}

INLINE floats capped(floats score, float cap) {
    return cap ? cap - 2 * cap / (exponential(score * (2 / cap)) + 1) : score;
}

INLINE Heads dense(const float *data, i64 heads, i64 size) { return (Heads){(float *)data, heads * size, size}; }

INLINE i64 vectors_of(const Problem *p) { return parts_of(p->queries * (p->heads / p->groups), LANES); }

typedef struct {
    const Problem *problem;
    float *out, *log_totals;
} Forward;

static void attend_vector(const void *job, i64 task) {
    const Forward f = *(const Forward *)job;
    const Problem *p = f.problem;
    Walk walk;
    floats query[p->size], sums[p->size], weights[CHUNK], largest = splat(-1e30f), total = {0};
    begin(&walk, p, task / vectors_of(p), task % vectors_of(p));
    read_lanes(query, &walk, p->query, p->size, p->scale);
    memset(sums, 0, sizeof sums);
    while (next_chunk(&walk, p)) {
        floats before = largest, added = {0};
        dot(weights, &walk, query, p->key, p->value, p->size);
        for (int j = 0; j < walk.count; j++) {
            weights[j] = capped(weights[j], p->cap);
            largest = where(sees(&walk, j) & (weights[j] > largest), weights[j], largest);
        }
        for (int j = 0; j < walk.count; j++)
            added += weights[j] = where(sees(&walk, j), exponential(weights[j] - largest), splat(0));
        /* Exactly 0 where it is negligible, or repeated scaling would end in subnormal sums. */
        floats kept = where(before - largest < -60.f, splat(0), exponential(before - largest));
        total = kept * total + added;
        gather(sums, kept, &walk, weights, p->value, p->size);
    }
    write_lanes(dense(f.out, p->heads, p->size), &walk, sums, p->size, 1 / total);
    for (int lane = 0; f.log_totals && lane < walk.lanes; lane++)
        f.log_totals[walk.query[lane] * p->heads + walk.head[lane]] = largest[lane] + __builtin_logf(total[lane]);
}

/* out [queries, heads, size], and if wanted the log of each softmax's total [queries, heads].
 * The queries' own keys and values, if given by query, are first stored at their nodes. */
void attend(i64 threads, const Problem *p, const Heads *key, const Heads *value, float *out, float *log_totals) {
    for (i64 query = 0; key && query < p->queries; query++)
        for (i64 group = 0; group < p->groups; group++) {
            memcpy(head_at(p->key, p->nodes[query], group), head_at(*key, query, group), 4 * p->size);
            memcpy(head_at(p->value, p->nodes[query], group), head_at(*value, query, group), 4 * p->size);
        }
    share(p->queries * p->heads * p->size > 512 ? threads : 1, p->groups * vectors_of(p), attend_vector,
          &(Forward){p, out, log_totals});
}

typedef struct {
    const Problem *problem;
    const float *log_totals;
    i64 parts;
    Heads out, to_out, to_query, to_key, to_value;
} Backward;

static void attend_vector_backward(const Problem *p, i64 group, i64 vector, const Backward *g) {
    Walk walk;
    floats query[p->size], to_out[p->size], sums[p->size], weights[CHUNK], slopes[CHUNK], mean = {0}, log_total = {0};
    float cap = p->cap;
    begin(&walk, p, group, vector);
    read_lanes(query, &walk, p->query, p->size, p->scale);
    read_lanes(to_out, &walk, g->to_out, p->size, 1);
    read_lanes(sums, &walk, g->out, p->size, 1);
    for (i64 d = 0; d < p->size; d++) mean += sums[d] * to_out[d], sums[d] = splat(0);
    for (int lane = 0; lane < walk.lanes; lane++)
        log_total[lane] = g->log_totals[walk.query[lane] * p->heads + walk.head[lane]];
    while (next_chunk(&walk, p)) {
        dot(weights, &walk, query, p->key, p->value, p->size);
        dot(slopes, &walk, to_out, p->value, (Heads){0}, p->size);
        for (int j = 0; j < walk.count; j++) {
            floats score = capped(weights[j], cap);
            weights[j] = where(sees(&walk, j), exponential(score - log_total), splat(0));
            slopes[j] = weights[j] * (slopes[j] - mean);
            if (cap) slopes[j] *= 1 - score * score / (cap * cap);
        }
        gather(sums, splat(1), &walk, slopes, p->key, p->size);
        scatter(g->to_key, &walk, slopes, p->query, p->size, p->scale);
        scatter(g->to_value, &walk, weights, g->to_out, p->size, 1);
    }
    write_lanes(g->to_query, &walk, sums, p->size, splat(p->scale));
}

static void attend_part_backward(const void *job, i64 task) {
    Backward g = *(const Backward *)job;
    const Problem *p = g.problem;
    i64 part = task % g.parts, offset = part * 2 * p->queries * p->groups * p->size;
    g.to_key.data += offset, g.to_value.data += offset;
    for (i64 vector = part; vector < vectors_of(p); vector += g.parts)
        attend_vector_backward(p, task / g.parts, vector, &g);
}

/* For queries that are all the nodes. `to_states` [parts, 2, nodes, groups, size] starts at zero. Each part takes a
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
        dense(to_states, p->groups, p->size),
        dense(to_states + p->queries * p->groups * p->size, p->groups, p->size),
    };
    share(threads, p->groups * parts, attend_part_backward, &job);
}
