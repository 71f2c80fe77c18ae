// SwiGLU on contiguous rows. A row of `projected` is the gate's `width` values, then up's.
#include "common.h"

INLINE float sigmoid(float x) {
    float small = decay(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

void swiglu(int threads, float *hidden, const float *projected, i64 rows, i64 width) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
        const float *gate = projected + 2 * row * width, *up = gate + width;
        SIMD for (i64 i = 0; i < width; i++)
            hidden[row * width + i] = gate[i] * sigmoid(gate[i]) * up[i];
    }
}

// `hidden` arrives as the gradient of SwiGLU's output, and leaves as that output.
void swiglu_backward(int threads, float *d_projected, float *hidden, const float *projected,
                     i64 rows, i64 width) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
        const float *gate = projected + 2 * row * width, *up = gate + width;
        float *d_gate = d_projected + 2 * row * width, *d_up = d_gate + width;
        float *h = hidden + row * width;
        SIMD for (i64 i = 0; i < width; i++) {
            float g = gate[i], u = up[i], dh = h[i], s = sigmoid(g);
            d_gate[i] = dh * u * s * (1 + g * (1 - s));
            d_up[i] = dh * (g * s);
            h[i] = g * s * u;
        }
    }
}
