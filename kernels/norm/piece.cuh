// Neighbouring elements that move in one access.
#pragma once

#include "common/numbers.cuh"

namespace tilesieve::norm {

TS_DEVICE void operator+=(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// Pairs of 16-bit elements stay packed.
template <class Element, int kCount>
class alignas(lesser<int>(kCount * sizeof(Element), 16)) Piece {
 public:
  TS_DEVICE static Piece filled(float value) {
    float values[kCount];
#pragma unroll
    for (float& each : values) each = value;
    return of(values);
  }

  TS_DEVICE static Piece of(const float (&values)[kCount]) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        piece.words_[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
      } else {
        piece.words_[i] = static_cast<Element>(values[i]);
      }
    }
    return piece;
  }

  TS_DEVICE float operator[](int index) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<Element>(words_[index / 2]);
      return index % 2 == 0 ? pair.x : pair.y;
    } else {
      return static_cast<float>(words_[index]);
    }
  }

  // Keeps the compiler from unpacking once before a loop, into twice the registers.
  TS_DEVICE void keep_packed() {
    if constexpr (kPaired) {
#pragma unroll
      for (uint32_t& word : words_) asm volatile("" : "+r"(word));
    }
  }

 private:
  static constexpr bool kPaired = sizeof(Element) == 2 && kCount > 1;
  static constexpr int kWords = kPaired ? kCount / 2 : kCount;

  cuda::std::conditional_t<kPaired, uint32_t, Element> words_[kWords];
};

}  // namespace tilesieve::norm
