// orthotrain's dropout masks, version 1, for CUDA kernels and for plain C++17.
//
// Pass a kernel the data of `key.tensor(device)`, `key.site` and `drop_threshold(p)`, and build a
// `Mask` from them. Below, `sample` counts from the start of this batch.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ORTHOTRAIN_INLINE __host__ __device__ __forceinline__
#else
#define ORTHOTRAIN_INLINE inline
#endif

namespace orthotrain {

constexpr int kMaskVersion = 1;
constexpr int kPhiloxRounds = 7;

// One Philox call: 16 bits for each of eight elements.
struct Group {
  uint32_t words[4];
  uint32_t threshold;

  ORTHOTRAIN_INLINE bool keeps(int lane) const {
    return ((words[lane / 2] >> (16 * (lane % 2))) & 0xFFFF) >= threshold;
  }
};

class Mask {
 public:
  // `key` points at (seed, step, first_sample).
  ORTHOTRAIN_INLINE Mask(const int64_t* key, uint32_t site, uint32_t threshold)
      : seed_(key[0]), step_(key[1]), first_sample_(key[2]), site_(site), threshold_(threshold) {}

  // Lane i decides row-major position 8 * index + i of the sample.
  ORTHOTRAIN_INLINE Group group(uint32_t sample, uint64_t index) const {
    return draw(site_, sample, index);
  }

  // Four groups share each span of 32 keys: lane 2w + h of the span's group g decides its key
  // 8w + 2g + h. Those are the columns that one thread holds after a matrix instruction.
  ORTHOTRAIN_INLINE Group attention_group(uint32_t sample, uint64_t head, uint64_t query,
                                          uint32_t index) const {
    return draw(1u << 15 | site_, sample, head << 39 | query << 18 | index);
  }

  // These two spend a whole Philox call on one element, so a fast kernel takes groups.
  ORTHOTRAIN_INLINE bool keeps(uint32_t sample, uint64_t position) const {
    return group(sample, position / 8).keeps(position % 8);
  }

  ORTHOTRAIN_INLINE bool keeps_attention(uint32_t sample, uint32_t head, uint32_t query,
                                         uint32_t key) const {
    const uint32_t span = key / 32, w = key % 32 / 8, g = key % 8 / 2, h = key % 2;
    return attention_group(sample, head, query, 4 * span + g).keeps(2 * w + h);
  }

 private:
  // Philox4x32 (Salmon et al., 2011).
  ORTHOTRAIN_INLINE Group draw(uint32_t tag, uint32_t sample, uint64_t index) const {
    uint32_t c0 = index, c1 = index >> 32 | tag << 16, c2 = first_sample_ + sample, c3 = step_;
    uint32_t k0 = seed_, k1 = seed_ >> 32;
    for (int round = 0; round < kPhiloxRounds; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * c0, second = uint64_t{0xCD9E8D57} * c2;
      c0 = second >> 32 ^ c1 ^ k0;
      c1 = second;
      c2 = first >> 32 ^ c3 ^ k1;
      c3 = first;
      k0 += 0x9E3779B9;
      k1 += 0xBB67AE85;
    }
    return {{c0, c1, c2, c3}, threshold_};
  }

  uint64_t seed_;
  uint32_t step_, first_sample_, site_, threshold_;
};

}  // namespace orthotrain
