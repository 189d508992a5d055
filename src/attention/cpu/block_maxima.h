// The largest visible logit of each query in each block of keys.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "attention/cpu/slots.h"

namespace tilesieve::attention::cpu {

// `head_row` is (batch * heads + head) * queries, and the scores' keys are those from `first_key` on.
template <class T>
void raise_block_maxima(const BlockMaxima& maxima, const Scores<T>& scores, std::int64_t head_row,
                        const StripQueries& queries, int first_key) {
  constexpr T kHidden = -std::numeric_limits<T>::infinity();
  for (int key = 0; key < scores.keys;) {
    const int block = (first_key + key) >> maxima.shift;
    std::array<T, kStrip> top;
    top.fill(kHidden);
    for (; key < scores.keys && (first_key + key) >> maxima.shift == block; ++key) {
      const std::uint32_t hidden = scores.hidden == nullptr ? 0 : scores.hidden[key];
      for (int lane = 0; lane < kStrip; ++lane)
        top[lane] =
            std::max(top[lane], (hidden >> lane & 1) != 0 ? kHidden : scores.values[key * kStrip + lane]);
    }
    for (int lane = 0; lane < kStrip; ++lane) {
      if (queries.tokens[lane] < 0 || top[lane] == kHidden) continue;
      // The cap keeps the scores' order, so only the largest needs it.
      const T logit =
          scores.softcap == 0 ? top[lane] : scores.softcap * std::tanh(top[lane] / scores.softcap);
      T& maximum = static_cast<T*>(maxima.data)[(head_row + queries.tokens[lane]) * maxima.blocks + block];
      maximum = std::max(maximum, logit);
    }
  }
}

}  // namespace tilesieve::attention::cpu
