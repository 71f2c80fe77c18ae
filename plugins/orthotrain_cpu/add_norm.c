// Dropout, residual add and RMSNorm, on contiguous (rows, width) matrices.
#include "common.h"

// The mask's bits for a stretch of one sample. Consecutive rows mostly share a stretch.
typedef struct {
    i64 sample, first;
    uint16_t bits[8 * DRAWS];
} Stretch;

// out = dropout(x), for `count` elements from `position` in a sample.
static void drop(float *out, const float *x, i64 count, i64 sample, i64 position, Mask mask,
                 Stretch *drawn) {
    for (i64 done = 0, n; done < count; done += n) {
        i64 skipped = (position + done) % (8 * DRAWS), first = position + done - skipped;
        if (drawn->sample != sample || drawn->first != first) {
            uint32_t words[4][DRAWS];
            draw(words, mask, sample, first / 8, 1);
            SIMD for (int group = 0; group < DRAWS; group++)
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++)
                    drawn->bits[8 * group + i] = words[i / 2][group] >> 16 * (i % 2);
            drawn->sample = sample, drawn->first = first;
        }
        n = least(count - done, 8 * DRAWS - skipped);
        SIMD for (i64 i = 0; i < n; i++)
            out[done + i] = dropped(x[done + i], drawn->bits[skipped + i], mask);
    }
}

void add_norm(int threads, float *stream, float *normed, float *inverse_rms, const float *branch,
              const float *residual, const float *weight, i64 rows, i64 sample_rows, i64 width,
              double eps, Mask mask) {
#pragma omp parallel num_threads(threads)
    {
        Stretch drawn = {.sample = -1};
#pragma omp for
        for (i64 row = 0; row < rows; row++) {
            const float *x = branch + row * width, *skip = residual + row * width;
            float *sum = stream + row * width, *y = normed + row * width;
            if (mask.key) {
                drop(sum, x, width, row / sample_rows, row % sample_rows * width, mask, &drawn);
                x = sum;
            }
            SIMD for (i64 i = 0; i < width; i++) sum[i] = skip[i] + x[i];
            float inverse = inverse_rms[row] = 1 / sqrt(mean_product(sum, sum, NULL, width) + eps);
            SIMD for (i64 i = 0; i < width; i++) y[i] = sum[i] * inverse * weight[i];
        }
    }
}

// Each run of `chunk` rows adds its share of d_weight to one zeroed row of `shares`, so the order
// of that sum doesn't depend on the number of threads. A frozen weight has no `shares`.
void add_norm_backward(int threads, float *d_residual, float *d_branch, float *d_weight,
                       float *shares, const float *d_stream, const float *d_normed,
                       const float *stream, const float *inverse_rms, const float *weight, i64 rows,
                       i64 sample_rows, i64 width, i64 chunk, Mask mask) {
    i64 chunks = (rows + chunk - 1) / chunk;
#pragma omp parallel for num_threads(threads)
    for (i64 c = 0; c < chunks; c++) {
        Stretch drawn = {.sample = -1};
        for (i64 row = c * chunk; row < least((c + 1) * chunk, rows); row++) {
            const float *x = stream + row * width, *dy = d_normed + row * width;
            const float *d_skip = d_stream + row * width;
            float *dx = d_residual + row * width, inverse = inverse_rms[row];
            float along = mean_product(dy, weight, x, width) * inverse;
            SIMD for (i64 i = 0; i < width; i++)
                dx[i] = d_skip[i] + (dy[i] * weight[i] - x[i] * inverse * along) * inverse;
            if (shares) {
                SIMD for (i64 i = 0; i < width; i++)
                    shares[c * width + i] += dy[i] * (x[i] * inverse);
            }
            if (mask.key)
                drop(d_branch + row * width, dx, width, row / sample_rows,
                     row % sample_rows * width, mask, &drawn);
        }
    }
    if (shares) add_shares(d_weight, shares, chunks, width);
}
