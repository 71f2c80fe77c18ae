// Rotate-half RoPE, alone or after an RMSNorm of each head. The tables are contiguous, as (tokens, half).
#include "common.h"

// Turns each head forwards (direction 1) or back (-1). `out` may be `in`.
void rotate(int threads, Heads out, Heads in, const float *cosines, const float *sines, i64 batch,
            i64 heads, i64 tokens, i64 half, double direction) {
    float sign = direction;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (i64 b = 0; b < batch; b++)
        for (i64 t = 0; t < tokens; t++)
            for (i64 h = 0; h < heads; h++) {
                const float *x = at(in, b, h, t), *c = cosines + t * half, *s = sines + t * half;
                float *y = at(out, b, h, t);
                SIMD for (i64 i = 0; i < half; i++) {
                    float low = x[i], high = x[half + i], sine = sign * s[i];
                    y[i] = low * c[i] - high * sine;
                    y[half + i] = high * c[i] + low * sine;
                }
            }
}

void norm_and_rotate(int threads, Heads out, Heads in, const float *weight, const float *cosines,
                     const float *sines, i64 batch, i64 heads, i64 tokens, i64 half, double eps) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (i64 b = 0; b < batch; b++)
        for (i64 t = 0; t < tokens; t++)
            for (i64 h = 0; h < heads; h++) {
                const float *x = at(in, b, h, t), *c = cosines + t * half, *s = sines + t * half;
                float *y = at(out, b, h, t);
                float inverse = 1 / sqrt(mean_product(x, x, NULL, 2 * half) + eps);
                SIMD for (i64 i = 0; i < half; i++) {
                    float low = x[i] * inverse * weight[i];
                    float high = x[half + i] * inverse * weight[half + i];
                    y[i] = low * c[i] - high * s[i];
                    y[half + i] = high * c[i] + low * s[i];
                }
            }
}

// `gradient` arrives as that of the norm's output, and leaves as that of its input. Each run of
// `chunk` tokens adds its share of d_weight to one zeroed row of `shares`, if that is given.
void head_norm_backward(int threads, Heads gradient, float *d_weight, float *shares, Heads in,
                        const float *weight, i64 batch, i64 heads, i64 tokens, i64 dim, i64 chunk,
                        double eps) {
    i64 rows = batch * tokens, chunks = (rows + chunk - 1) / chunk;
#pragma omp parallel for num_threads(threads)
    for (i64 c = 0; c < chunks; c++)
        for (i64 row = c * chunk; row < least((c + 1) * chunk, rows); row++)
            for (i64 h = 0, b = row / tokens, t = row % tokens; h < heads; h++) {
                const float *x = at(in, b, h, t);
                float *g = at(gradient, b, h, t);
                float inverse = 1 / sqrt(mean_product(x, x, NULL, dim) + eps);
                float along = mean_product(g, weight, x, dim) * inverse;
                if (shares) {
                    SIMD for (i64 i = 0; i < dim; i++)
                        shares[c * dim + i] += g[i] * (x[i] * inverse);
                }
                SIMD for (i64 i = 0; i < dim; i++)
                    g[i] = (g[i] * weight[i] - x[i] * inverse * along) * inverse;
            }
    if (shares) add_shares(d_weight, shares, chunks, dim);
}
