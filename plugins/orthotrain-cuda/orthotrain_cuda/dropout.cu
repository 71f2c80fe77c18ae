// Dropout in one pass, with one thread for each group of eight elements. Backward is the same pass.
// It has a C interface and none of PyTorch's headers, so it builds in seconds and for any torch.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "orthotrain_mask.h"

namespace {

constexpr int kThreads = 256;

struct Problem {
  const int64_t* key;
  uint64_t samples, sample_size;
  uint32_t site, threshold;
  float scale;

  __host__ __device__ uint64_t groups_in_sample() const { return (sample_size + 7) / 8; }
};

// One 16-byte load or store in fp16 and bf16, and two in fp32.
template <typename T>
struct alignas(16) Eight {
  T values[8];
};

// `Whole` says that every group is full and starts on a 16-byte boundary.
template <typename T, bool Whole>
__global__ void __launch_bounds__(kThreads)
    dropout(const T* __restrict__ x, T* __restrict__ y, Problem problem) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t groups = problem.groups_in_sample();
  if (thread >= problem.samples * groups) return;
  const uint64_t sample = thread / groups, index = thread % groups;
  const orthotrain::Mask mask(problem.key, problem.site, problem.threshold);

  // This selects rather than multiplies, so that a dropped infinity gives zero.
  const auto apply = [&](T value, bool kept) {
    return static_cast<T>(kept ? static_cast<float>(value) * problem.scale : 0.0f);
  };
  if constexpr (Whole) {
    Eight<T> eight = reinterpret_cast<const Eight<T>*>(x)[thread];
    const orthotrain::Group group = mask.group(sample, index);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      eight.values[lane] = apply(eight.values[lane], group.keeps(lane));
    }
    reinterpret_cast<Eight<T>*>(y)[thread] = eight;
  } else {
    const orthotrain::Group group = mask.group(sample, index);
    const uint64_t first = sample * problem.sample_size + 8 * index;
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      if (8 * index + lane < problem.sample_size) {
        y[first + lane] = apply(x[first + lane], group.keeps(lane));
      }
    }
  }
}

template <typename T>
void launch(const void* x, void* y, const Problem& problem, cudaStream_t stream) {
  const bool aligned = (reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(y)) % 16 == 0;
  const auto kernel = aligned && problem.sample_size % 8 == 0 ? dropout<T, true> : dropout<T, false>;
  const unsigned blocks = (problem.samples * problem.groups_in_sample() + kThreads - 1) / kThreads;
  kernel<<<blocks, kThreads, 0, stream>>>(static_cast<const T*>(x), static_cast<T*>(y), problem);
}

}  // namespace

// x and y are dense and not empty; dtype is 0 for fp32, 1 for fp16 and 2 for bf16.
// Returns null, or CUDA's message.
extern "C" const char* orthotrain_dropout(const void* x, void* y, const int64_t* key,
                                          uint64_t samples, uint64_t sample_size, uint32_t site,
                                          uint32_t threshold, float scale, int dtype, int device,
                                          cudaStream_t stream) {
  const Problem problem{key, samples, sample_size, site, threshold, scale};
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    const auto typed = dtype == 0 ? launch<float> : dtype == 1 ? launch<__half> : launch<__nv_bfloat16>;
    typed(x, y, problem, stream);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
