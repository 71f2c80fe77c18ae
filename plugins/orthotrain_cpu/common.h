// What the kernels share: a strided view, mask version 1 (docs/masks.md), an exponential and sums.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define SIMD _Pragma("omp simd")

typedef int64_t i64;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

// (batch, heads, tokens, dim), whose last stride is 1.
typedef struct {
    float *data;
    i64 batch, head, token;  // strides, in elements
} Heads;

INLINE float *at(Heads x, i64 batch, i64 head, i64 token) {
    return x.data + batch * x.batch + head * x.head + token * x.token;
}

typedef struct {
    const i64 *key;  // seed, step and first sample; NULL without dropout
    i64 site;
    uint32_t threshold;  // an element is dropped when its 16 bits are below this
    float scale;
} Mask;

enum { DRAWS = 32 };  // Philox calls side by side

// words[w][i] is word w of Philox4x32-7 for the group `first + i * stride` of a sample.
static inline void draw(uint32_t words[4][DRAWS], Mask mask, i64 sample, i64 first, i64 stride) {
    uint64_t seed = mask.key[0];
    uint32_t step = mask.key[1], global_sample = mask.key[2] + sample, tag = mask.site << 16;
    SIMD for (int i = 0; i < DRAWS; i++) {
        uint64_t group = first + i * stride;
        uint32_t c0 = group, c1 = (uint32_t)(group >> 32) | tag, c2 = global_sample, c3 = step;
        uint32_t k0 = seed, k1 = seed >> 32;
#pragma GCC unroll 7
        for (int round = 0; round < 7; round++) {
            uint64_t a = (uint64_t)c0 * 0xD2511F53u, b = (uint64_t)c2 * 0xCD9E8D57u;
            c0 = (uint32_t)(b >> 32) ^ c1 ^ k0, c1 = b;
            c2 = (uint32_t)(a >> 32) ^ c3 ^ k1, c3 = a;
            k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
        }
        words[0][i] = c0, words[1][i] = c1, words[2][i] = c2, words[3][i] = c3;
    }
}

// This selects rather than multiplies, so that a dropped infinity gives zero.
INLINE float dropped(float x, uint32_t bits, Mask mask) {
    return bits < mask.threshold ? 0 : x * mask.scale;
}

// exp(x) for x <= 0, in a form that vectorises. NaN gives NaN, and what would be subnormal gives 0.
INLINE float decay(float x) {
    const float shift = 0x1.8p23f + 127;  // adding it rounds, and leaves a biased exponent
    union { float value; uint32_t bits; } power = {x * 1.44269504f + shift};
    float n = power.value - shift;
    float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    power.bits <<= 23;
    return x < -87 ? 0 : series * power.value;
}

// The mean of a * b * c, or of a * b. Short sums in fp32 are fast, and their total in fp64 is exact
// enough at any width.
INLINE float mean_product(const float *a, const float *b, const float *c, i64 width) {
    double total = 0;
    for (i64 first = 0; first < width; first += 256) {
        float sum = 0;
        i64 stop = least(first + 256, width);
#pragma omp simd reduction(+ : sum)
        for (i64 i = first; i < stop; i++) sum += a[i] * b[i] * (c ? c[i] : 1);
        total += sum;
    }
    return total / width;
}

// Adds up the rows of `shares`, in an order that doesn't depend on the number of threads.
INLINE void add_shares(float *d_weight, const float *shares, i64 chunks, i64 width) {
    for (i64 i = 0; i < width; i++) {
        double total = 0;
        for (i64 c = 0; c < chunks; c++) total += shares[c * width + i];
        d_weight[i] = total;
    }
}
