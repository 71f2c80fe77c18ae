// Prints the header's masks for a (2, 3, 70) tensor, and then for a far corner of attention.
#include <cstdio>
#include <cstdlib>

#include "orthotrain_mask.h"

int main(int, char** argv) {
  const int64_t key[] = {std::atoll(argv[1]), std::atoll(argv[2]), std::atoll(argv[3])};
  const orthotrain::Mask mask(key, std::atoi(argv[4]), std::atoi(argv[5]));
  for (int i = 0; i < 2 * 210; ++i) std::printf("%d", mask.keeps(i / 210, i % 210));
  for (int sample = 0; sample < 2; ++sample)
    for (int head = 0; head < 3; ++head)
      for (int query = 2000000; query < 2000002; ++query)
        for (int k = 1000005; k < 1000075; ++k)
          std::printf("%d", mask.keeps_attention(sample, head, query, k));
}
