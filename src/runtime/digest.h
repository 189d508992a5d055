// 128-bit FNV-1a, for cache keys and checksums. It guards against accidents, not against forgery.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tilesieve::runtime {

class Digest {
 public:
  static constexpr std::size_t kHexDigits = 32;

  // The length is mixed in too, so that ("ab", "c") and ("a", "bc") differ.
  Digest& add(std::string_view piece) {
    mix(std::to_string(piece.size()) + ':');
    mix(piece);
    return *this;
  }

  [[nodiscard]] std::string hex() const {
    std::string text;
    for (int shift = 124; shift >= 0; shift -= 4) text += "0123456789abcdef"[(state_ >> shift) & 15];
    return text;
  }

 private:
  using Word = __uint128_t;
  static constexpr Word kOffsetBasis = (Word{0x6c62272e07bb0142} << 64) | 0x62b821756295c58d;
  static constexpr Word kPrime = (Word{1} << 88) | 0x13b;

  void mix(std::string_view bytes) {
    for (const unsigned char byte : bytes) state_ = (state_ ^ byte) * kPrime;
  }

  Word state_ = kOffsetBasis;
};

}  // namespace tilesieve::runtime
