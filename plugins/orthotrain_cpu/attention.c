// Tiled online-softmax attention. A tile holds a key in each row and a query in each column, so
// the softmax runs down the vector lanes and no head size needs a case of its own.
#include <float.h>
#include <omp.h>

#include "common.h"

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };  // a product keeps ROWS x 2 vectors in registers
#elif defined(__AVX2__)
enum { LANES = 8, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif
enum { KEYS = 64, QUERIES = DRAWS };

#define EACH_QUERY(i) SIMD for (int i = 0; i < QUERIES; i++)
#define ALIGNED __attribute__((aligned(64)))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Row[QUERIES];

typedef struct {
    i64 batch, heads, kv_heads, queries, keys, dim;
    const i64 *seen;  // (2, batch, queries): each query's first key, and the one after its last
    float scale;
} Problem;

// c (m, n) = a (m, k) b (k, n), or c += that. n is a multiple of QUERIES.
static void product(float *c, i64 c_row, int adds, const float *a, i64 a_row, i64 a_column,
                    const float *b, i64 b_row, i64 m, i64 n, i64 k) {
    for (i64 j = 0; j < n; j += 2 * LANES)
        for (i64 i = 0; i < m; i += ROWS) {
            Vector left[ROWS], right[ROWS];
            i64 start[ROWS];
#pragma GCC unroll 8
            for (int r = 0; r < ROWS; r++) {
                left[r] = right[r] = (Vector){0};
                start[r] = least(i + r, m - 1) * a_row;  // rows past the end repeat the last
            }
            const float *column = a, *row = b + j;
            for (i64 l = 0; l < k; l++, column += a_column, row += b_row) {
                Vector x = ((const Vector *)row)[0], y = ((const Vector *)row)[1];
#pragma GCC unroll 8
                for (int r = 0; r < ROWS; r++)
                    left[r] += column[start[r]] * x, right[r] += column[start[r]] * y;
            }
#pragma GCC unroll 8
            for (int r = 0; r < ROWS; r++)
                if (i + r < m) {
                    Vector *out = (Vector *)(c + (i + r) * c_row + j);
                    if (adds) left[r] += out[0], right[r] += out[1];
                    out[0] = left[r], out[1] = right[r];
                }
        }
}

// tile (keys, QUERIES) = x (keys, dim) columns (dim, QUERIES)
static void score(Row *tile, const float *x, i64 stride, Row *columns, i64 keys, i64 dim) {
    product(*tile, QUERIES, 0, x, stride, 1, *columns, QUERIES, keys, QUERIES, dim);
}

// columns (dim, QUERIES) += the transpose of x (keys, dim), times tile (keys, QUERIES)
static void mix(Row *columns, const float *x, i64 stride, Row *tile, i64 keys, i64 dim) {
    product(*columns, QUERIES, 1, x, 1, stride, *tile, QUERIES, dim, QUERIES, keys);
}

// `count` rows of x, times `factor`, become the first columns. The others are zero.
static void to_columns(Row *columns, const float *x, i64 stride, i64 count, i64 dim, float factor) {
    if (count < QUERIES) memset(columns, 0, dim * sizeof(Row));
    for (i64 i = 0; i < count; i++)
        for (i64 d = 0; d < dim; d++) columns[d][i] = x[i * stride + d] * factor;
}

static void to_rows(float *x, i64 stride, Row *columns, i64 count, i64 dim) {
    for (i64 i = 0; i < count; i++)
        for (i64 d = 0; d < dim; d++) x[i * stride + d] = columns[d][i];
}

// The mask's 16 bits for each element of a tile.
static void draw_tile(uint32_t bits[KEYS][QUERIES], Mask mask, i64 sample, i64 head, i64 query,
                      i64 key, i64 keys) {
    mask.site |= 1 << 15;
    for (i64 span = 0; span < keys; span += 32)
        for (int g = 0; g < 4; g++) {
            uint32_t words[4][DRAWS];
            draw(words, mask, sample, head << 39 | query << 18 | ((key + span) / 8 + g), 1 << 18);
            for (int w = 0; w < 4; w++) EACH_QUERY(i) {
                bits[span + 8 * w + 2 * g][i] = words[w][i] & 0xFFFF;
                bits[span + 8 * w + 2 * g + 1][i] = words[w][i] >> 16;
            }
        }
}

// The keys that a tile's queries see: column i sees those from first[i] up to stop[i].
typedef struct {
    int first[QUERIES], stop[QUERIES];
} Sight;

// Columns past `count` repeat the last query, so neither array decreases.
static Sight sight_of(Problem n, i64 sample, i64 query, i64 count) {
    const i64 *first = n.seen + sample * n.queries + query, *stop = first + n.batch * n.queries;
    Sight sight;
    for (int i = 0; i < QUERIES; i++)
        sight.first[i] = first[least(i, count - 1)], sight.stop[i] = stop[least(i, count - 1)];
    return sight;
}

// The first key of the first tile, rounded down to the start of one of the mask's spans of 32.
INLINE i64 first_key(const Sight *sight) { return sight->first[0] / 32 * 32; }

// Hidden scores become minus infinity. Only keys that some of the queries don't see take any work.
static void hide(Row *tile, const Sight *sight, i64 first, i64 keys) {
    for (int j = 0, key = first; j < keys; j++, key++)
        if (key < sight->first[QUERIES - 1] || key >= sight->stop[0]) EACH_QUERY(i) {
            int hidden = (key < sight->first[i]) | (key >= sight->stop[i]);
            tile[j][i] = hidden ? -INFINITY : tile[j][i];
        }
}

// The scale is applied in two parts. Its sign goes into q, and its magnitude multiplies a score
// only after the peak has been subtracted. That keeps huge scores finite.
INLINE float sign(float scale) { return (scale > 0) - (scale < 0); }
INLINE float size_of(float scale) { return scale == 0 ? 1 : fabsf(scale); }

// `statistics` is (batch, heads, tiles, 2, QUERIES): each query's peak score, then 1 / its total.
// `scratch` is (threads, 2, dim, QUERIES).
void attention(int threads, Heads out, Row *statistics, Row *scratch, Heads q, Heads k, Heads v,
               Problem n, Mask mask) {
    i64 tiles = (n.queries + QUERIES - 1) / QUERIES;
    float size = size_of(n.scale);
#pragma omp parallel for schedule(dynamic, 2) num_threads(threads)
    for (i64 task = 0; task < n.batch * n.heads * tiles; task++) {
        i64 b = task / tiles / n.heads, h = task / tiles % n.heads, query = task % tiles * QUERIES;
        i64 kv = h / (n.heads / n.kv_heads), count = least(QUERIES, n.queries - query);
        Sight sight = sight_of(n, b, query, count);
        i64 end = sight.stop[QUERIES - 1];
        Row *qs = scratch + omp_get_thread_num() * 2 * n.dim, *mixed = qs + n.dim;
        ALIGNED Row tile[KEYS], peak, total = {0}, fade;
        ALIGNED uint32_t bits[KEYS][QUERIES];
        to_columns(qs, at(q, b, h, query), q.token, count, n.dim, sign(n.scale));
        memset(mixed, 0, n.dim * sizeof(Row));
        EACH_QUERY(i) peak[i] = -FLT_MAX;

        for (i64 key = first_key(&sight); key < end; key += KEYS) {
            i64 keys = least(KEYS, end - key);
            ALIGNED Row before, sum = {0};
            memcpy(before, peak, sizeof(Row));
            score(tile, at(k, b, kv, key), k.token, qs, keys, n.dim);
            hide(tile, &sight, key, keys);
            for (i64 j = 0; j < keys; j++)
                EACH_QUERY(i) peak[i] = tile[j][i] > peak[i] ? tile[j][i] : peak[i];
            for (i64 j = 0; j < keys; j++)
                EACH_QUERY(i) sum[i] += tile[j][i] = decay((tile[j][i] - peak[i]) * size);
            if (mask.key) {
                draw_tile(bits, mask, b, h, query, key, keys);
                for (i64 j = 0; j < keys; j++)
                    EACH_QUERY(i) tile[j][i] = dropped(tile[j][i], bits[j][i], mask);
            }
            EACH_QUERY(i) {
                fade[i] = decay((before[i] - peak[i]) * size);
                total[i] = total[i] * fade[i] + sum[i];
            }
            for (i64 d = 0; d < n.dim; d++) EACH_QUERY(i) mixed[d][i] *= fade[i];
            mix(mixed, at(v, b, kv, key), v.token, tile, keys, n.dim);
        }

        float *inverse = statistics[2 * task + 1];
        memcpy(statistics[2 * task], peak, sizeof(Row));
        EACH_QUERY(i) inverse[i] = sight.first[i] == sight.stop[i] ? 0 : 1 / total[i];
        for (i64 d = 0; d < n.dim; d++) EACH_QUERY(i) mixed[d][i] *= inverse[i];
        to_rows(at(out, b, h, query), out.token, mixed, count, n.dim);
    }
}

// One thread owns each kv head, and so its sums in dk and dv, which are contiguous. n.dim is a
// multiple of QUERIES, and `scratch` is (threads, 3, dim, QUERIES).
void attention_backward(int threads, Heads dq, Heads dk, Heads dv, Heads q, Heads k, Heads v,
                        Heads out, Heads d_out, Row *statistics, Row *scratch, Problem n,
                        Mask mask) {
    i64 tiles = (n.queries + QUERIES - 1) / QUERIES, group = n.heads / n.kv_heads;
    float size = size_of(n.scale);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (i64 task = 0; task < n.batch * n.kv_heads; task++) {
        i64 b = task / n.kv_heads, kv = task % n.kv_heads;
        Row *qs = scratch + omp_get_thread_num() * 3 * n.dim;
        Row *d_outs = qs + n.dim, *dqs = d_outs + n.dim;
        memset(at(dk, b, kv, 0), 0, n.keys * n.dim * sizeof(float));
        memset(at(dv, b, kv, 0), 0, n.keys * n.dim * sizeof(float));

        for (i64 part = 0; part < group * tiles; part++) {
            i64 h = kv * group + part / tiles, query = part % tiles * QUERIES;
            i64 count = least(QUERIES, n.queries - query);
            Sight sight = sight_of(n, b, query, count);
            i64 end = sight.stop[QUERIES - 1];
            const float *peak = statistics[2 * (task * group * tiles + part)];
            const float *inverse = peak + QUERIES;
            const float *q_rows = at(q, b, h, query), *d_out_rows = at(d_out, b, h, query);
            ALIGNED Row tile[KEYS], d_tile[KEYS], along = {0};
            ALIGNED uint32_t bits[KEYS][QUERIES];
            to_columns(qs, q_rows, q.token, count, n.dim, sign(n.scale));
            to_columns(d_outs, d_out_rows, d_out.token, count, n.dim, 1);
            memset(dqs, 0, n.dim * sizeof(Row));
            for (i64 i = 0; i < count; i++) {
                const float *y = at(out, b, h, query + i), *dy = d_out_rows + i * d_out.token;
                float sum = 0;
#pragma omp simd reduction(+ : sum)
                for (i64 d = 0; d < n.dim; d++) sum += y[d] * dy[d];
                along[i] = sum;
            }

            for (i64 key = first_key(&sight); key < end; key += KEYS) {
                i64 keys = least(KEYS, end - key);
                score(tile, at(k, b, kv, key), k.token, qs, keys, n.dim);
                score(d_tile, at(v, b, kv, key), v.token, d_outs, keys, n.dim);
                hide(tile, &sight, key, keys);
                if (mask.key) draw_tile(bits, mask, b, h, query, key, keys);
                for (i64 j = 0; j < keys; j++) {
                    if (mask.key)
                        EACH_QUERY(i) d_tile[j][i] = dropped(d_tile[j][i], bits[j][i], mask);
                    EACH_QUERY(i) {
                        tile[j][i] = decay((tile[j][i] - peak[i]) * size) * inverse[i];
                        d_tile[j][i] = tile[j][i] * (d_tile[j][i] - along[i]) * n.scale;
                    }
                    if (mask.key) EACH_QUERY(i) tile[j][i] = dropped(tile[j][i], bits[j][i], mask);
                }
                product(at(dv, b, kv, key), dv.token, 1, *tile, QUERIES, 1, d_out_rows,
                        d_out.token, keys, n.dim, count);
                product(at(dk, b, kv, key), dk.token, 1, *d_tile, QUERIES, 1, q_rows, q.token,
                        keys, n.dim, count);
                mix(dqs, at(k, b, kv, key), k.token, d_tile, keys, n.dim);
            }
            to_rows(at(dq, b, h, query), dq.token, dqs, count, n.dim);
        }
    }
}
