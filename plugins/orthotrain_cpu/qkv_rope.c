// Rotate-half RoPE. The tables are contiguous, as (tokens, half).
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
