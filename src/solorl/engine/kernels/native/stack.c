/* All the decoder layers of a model of Llama's shape in one call. Between products that sweep the caches, Python would
 * take as long as the arithmetic. These are the same kernels in the same order as there, and so give the same bits. */

#include "attention.h"
#include "products.h"
#include "rowwise.h"

typedef struct {
    const Linear *attention_in, *attention_out, *mlp_in, *mlp_out;
    const float *attention_gain, *mlp_gain, *query_gain, *key_gain; /* the last two may be absent */
    i64 window, rotates;
} Layer;

/* Where a tape keeps one of a layer's activations, for its first `room` rows. */
typedef struct {
    float *data;
    i64 room;
} Kept;

enum { ATTENTION_IN, ATTENTION_OUT, MLP_IN, OUTPUT, ATTENDED, LOG_TOTALS, ACTIVATIONS };

typedef struct {
    i64 threads, count;
    const Layer *layers;
    double epsilon;
    const Problem *attention; /* but for its queries' and its pool's places */
    float *const *pools;      /* of each layer: [groups, nodes, 2, size] */
    i64 turned;
    const float *cos, *sin;
    const Kept *tape; /* [layers, ACTIVATIONS], or none */
    i64 first_row;    /* on the tape */
    float *hidden;    /* [rows, width]: the inputs, and then the outputs */
    float *wide, *narrow, *other, *lowered, *log_totals;
} Pass;

/* An activation is computed straight onto the tape where all its rows fit, and else in `scratch`. */
typedef struct {
    float *data, *rest;
    i64 rest_bytes;
} Place;

static Place place(const Pass *p, i64 layer, int activation, i64 width, float *scratch) {
    Kept kept = p->tape ? p->tape[layer * ACTIVATIONS + activation] : (Kept){0};
    i64 room = kept.room - p->first_row;
    if (room <= 0) return (Place){.data = scratch};
    float *next = kept.data + p->first_row * width;
    return room >= p->attention->queries ? (Place){.data = next} : (Place){scratch, next, 4 * room * width};
}

static float *filled(Place place) {
    if (place.rest) memcpy(place.rest, place.data, place.rest_bytes);
    return place.data;
}

static float *projected(const Pass *p, i64 layer, int activation, const Linear *linear, float *inputs, float *scratch) {
    Place out = place(p, layer, activation, linear->width, scratch);
    project(p->threads, linear, p->attention->queries, inputs, p->lowered, out.data);
    return filled(out);
}

/* Queries or keys, normalised and rotated into `out` [rows, count, size] if the layer does either. */
static Heads positioned(const Pass *p, const Layer *layer, Heads heads, i64 count, const float *gain, float *out) {
    const i64 rows = p->attention->queries, size = p->attention->size;
    if (!gain && !layer->rotates) return heads;
    /* Turning nothing is a copy. */
    rotate(p->threads, rows, count, size, heads.data, heads.row_step, size, gain ? 0 : p->turned, p->cos, p->sin, 1,
           out);
    if (gain) normalize(p->threads, rows * count, size, out, gain, p->epsilon, 0, out);
    if (gain && layer->rotates)
        rotate(p->threads, rows, count, size, out, count * size, size, p->turned, p->cos, p->sin, 1, out);
    return (Heads){out, count * size, size};
}

static float *attended(const Pass *p, i64 index, float *mixed) {
    const Layer *layer = p->layers + index;
    Problem a = *p->attention;
    const i64 step = layer->attention_in->width, queries = a.heads * a.size, keys = a.groups * a.size;
    a.window = layer->window, a.key.data = p->pools[index], a.value.data = a.key.data + a.size;
    a.query = positioned(p, layer, (Heads){mixed, step, a.size}, a.heads, layer->query_gain, p->other);
    Heads key = {mixed + queries, step, a.size}, value = {mixed + queries + keys, step, a.size};
    key = positioned(p, layer, key, a.groups, layer->key_gain, p->other + a.queries * queries);
    Place out = place(p, index, ATTENDED, queries, p->narrow),
          totals = place(p, index, LOG_TOTALS, a.heads, p->log_totals);
    attend(p->threads, &a, &key, &value, out.data, p->tape ? totals.data : 0);
    filled(totals);
    return filled(out);
}

void run_stack(const Pass *p) {
    const i64 rows = p->attention->queries, width = p->layers->mlp_out->width;
    const float *hidden = p->hidden;
    for (i64 index = 0; index < p->count; index++) {
        const Layer *layer = p->layers + index;
        const i64 inner = layer->mlp_in->width / 2;
        normalize(p->threads, rows, width, hidden, layer->attention_gain, p->epsilon, 0, p->narrow);
        float *next = attended(p, index, projected(p, index, ATTENTION_IN, layer->attention_in, p->narrow, p->wide));
        add(p->threads, rows, width, hidden, projected(p, index, ATTENTION_OUT, layer->attention_out, next, p->other),
            p->hidden);
        normalize(p->threads, rows, width, p->hidden, layer->mlp_gain, p->epsilon, 0, p->narrow);
        next = projected(p, index, MLP_IN, layer->mlp_in, p->narrow, p->wide);
        gate(p->threads, rows, inner, next, next + inner, 2 * inner, 1, 0, 0, p->other, 0);
        project(p->threads, layer->mlp_out, rows, p->other, p->lowered, p->narrow);
        Place out = place(p, index, OUTPUT, width, p->hidden);
        add(p->threads, rows, width, p->hidden, p->narrow, out.data);
        hidden = filled(out);
    }
    if (hidden != p->hidden) memcpy(p->hidden, hidden, 4 * rows * width);
}
