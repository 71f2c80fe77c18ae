// The MLP's activations on contiguous rows. A row of `projected` is the gate's `width` values and
// then up's, or up's alone where the activation has no gate.
#include "common.h"

// A function that an activation applies to its first input, at one point.
typedef struct {
    float value, slope;
} Curve;

INLINE float sigmoid(float x) {
    float small = decay(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

INLINE Curve silu(float x) {
    float s = sigmoid(x);
    return (Curve){x * s, s * (1 + x * (1 - s))};
}

// The tanh approximation, in which (1 + tanh(y)) / 2 is sigmoid(2 y).
INLINE Curve gelu(float x) {
    const float linear = 1.5957691216f, cubic = 0.0713548163f;
    float s = sigmoid(x * (linear + cubic * x * x));
    return (Curve){x * s, s * (1 + x * (1 - s) * (linear + 3 * cubic * x * x))};
}

INLINE Curve squared_relu(float x) {
    float positive = x < 0 ? 0 : x;
    return (Curve){positive * positive, 2 * positive};
}

// Defines `name` and `name_backward`. In backward, `hidden` arrives as the gradient of the
// activation's output, and leaves as that output.
#define ACTIVATION(name, curve, gated)                                                           \
    void name(int threads, float *hidden, const float *projected, i64 rows, i64 width) {         \
        _Pragma("omp parallel for num_threads(threads)")                                         \
        for (i64 row = 0; row < rows; row++) {                                                   \
            const float *x = projected + (1 + gated) * row * width;                              \
            SIMD for (i64 i = 0; i < width; i++)                                                 \
                hidden[row * width + i] = curve(x[i]).value * (gated ? x[width + i] : 1);        \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(int threads, float *d_projected, float *hidden, const float *projected, \
                         i64 rows, i64 width) {                                                  \
        _Pragma("omp parallel for num_threads(threads)")                                         \
        for (i64 row = 0; row < rows; row++) {                                                   \
            const float *x = projected + (1 + gated) * row * width;                              \
            float *dx = d_projected + (1 + gated) * row * width, *h = hidden + row * width;      \
            SIMD for (i64 i = 0; i < width; i++) {                                               \
                float value = curve(x[i]).value, slope = curve(x[i]).slope;                      \
                float up = gated ? x[width + i] : 1, dh = h[i];                                  \
                dx[i] = dh * up * slope;                                                         \
                if (gated) dx[width + i] = dh * value;                                           \
                h[i] = value * up;                                                               \
            }                                                                                    \
        }                                                                                        \
    }

ACTIVATION(swiglu, silu, 1)
ACTIVATION(geglu, gelu, 1)
ACTIVATION(relu2, squared_relu, 0)
