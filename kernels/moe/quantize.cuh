// NVFP4 activations. Neighbouring lanes hold a block of 32 values, in equal numbers of octets.
#pragma once

#include <cuda_fp8.h>

#include <cuda/std/type_traits>

#include "common/warp.cuh"
#include "moe/native_layout.h"
#include "moe/octet.cuh"

namespace tilesieve::moe {

inline constexpr float kLargestCode = 6;

// The largest magnitude in the block, NaN apart. The whole warp must call it.
template <class... Octets>
TS_DEVICE float block_peak(const Octets&... octets) {
  __nv_bfloat162 peak = {};
  const auto raise = [&](const Octet& octet) {
    const auto& [a, b, c, d] = octet.pairs;
    peak = __hmax2(peak, __hmax2(__hmax2(__habs2(a), __habs2(b)), __hmax2(__habs2(c), __habs2(d))));
  };
  (raise(octets), ...);
  return lane_max<kBlockOctets / sizeof...(Octets)>(fmaxf(__low2float(peak), __high2float(peak)));
}

TS_DEVICE float scale_value(unsigned char e4m3) {
  return __half2float(__nv_cvt_fp8_to_halfraw(e4m3, __NV_E4M3));
}

// The order of the float operations is part of the format: another would change some bytes.
class BlockQuantizer {
 public:
  TS_DEVICE BlockQuantizer(float peak, float global_scale) {
    const float unit = peak > 0 ? sixth(peak) : 1;
    scale_byte_ = __nv_cvt_float_to_fp8(unit * global_scale, __NV_SATFINITE, __NV_E4M3);
    scale_ = scale_value(scale_byte_);
    ratio_ = (scale_ > 0 ? global_scale : 0) / (scale_ > 0 ? scale_ : 1);
  }

  TS_DEVICE unsigned char scale_byte() const { return scale_byte_; }

  // Each code's value times the scale, which bfloat16 holds exactly.
  TS_DEVICE Octet rounded(const Octet& octet) const {
    return octet.map([&](float value) { return nearest_code(__fmul_rn(value, ratio_)); }) * scale_;
  }

  TS_DEVICE BFloat16 rounded(BFloat16 value) const {
    return __hmul_rn(BFloat16{nearest_code(__fmul_rn(value, ratio_))}, BFloat16{scale_});
  }

  // A nibble for each value, lowest first.
  TS_DEVICE uint32_t codes(const Octet& octet) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [even, odd] = octet.pair(i);
      word |= code_pair(__fmul_rn(even, ratio_), __fmul_rn(odd, ratio_)) << 8 * i;
    }
    return word;
  }

  TS_DEVICE CodedOctet coded(const Octet& octet) const { return {codes(octet), scale_byte_}; }

 private:
  // The rounded quotient, without the branches of a division.
  TS_DEVICE static float sixth(float value) {
    const float estimate = __fmul_rn(value, 1 / kLargestCode);
    return value == kInfinity ? value
                              : fmaf(fmaf(estimate, -kLargestCode, value), 1 / kLargestCode, estimate);
  }

  // NaN becomes 6.
  TS_DEVICE static float saturated(float product) {
#if __CUDA_ARCH__ >= 860
    asm("min.xorsign.abs.f32 %0, %0, %1;"
        : "+f"(product)
        : "f"(kLargestCode));  // a product's NaN has no sign
    return product;
#else
    return fmaxf(fminf(product, kLargestCode), -kLargestCode);
#endif
  }

  // Adding a large power of two leaves one mantissa bit, or steps of a half below 1, with ties to even.
  TS_DEVICE static float nearest_code(float value) {
    constexpr float kShift = 1.5F * (1 << 22);
    const float bounded = saturated(value);
    const float binade = fmaxf(__uint_as_float(__float_as_uint(bounded) & 0x7f800000), 1);
    return fmaf(binade, -kShift, fmaf(binade, kShift, bounded));
  }

  // Times 2^-126, a code's three magnitude bits are the float's bits 24 to 22. A zero keeps its sign.
  TS_DEVICE static uint32_t code(float value) {
    const uint32_t sign = __float_as_uint(fminf(value, kLargestCode)) >> 31;
    return sign << 3 | __float_as_uint(fabsf(nearest_code(value)) * 0x1p-126F) >> 22;
  }

  // Blackwell's conversion follows the same rules, for ties, zeros and NaN alike.
  TS_DEVICE static uint32_t code_pair(float even, float odd) {
#if __CUDA_ARCH__ >= 1000
    uint32_t both;
    asm("{ .reg .b8 both; cvt.rn.satfinite.e2m1x2.f32 both, %2, %1; cvt.u32.u8 %0, both; }"
        : "=r"(both)
        : "f"(even), "f"(odd));
    return both;
#else
    return code(even) | code(odd) << 4;
#endif
  }

  unsigned char scale_byte_;
  float scale_;
  float ratio_;
};

// The inverse of BlockQuantizer::coded.
TS_DEVICE Octet dequantized(CodedOctet octet) {
  const auto [codes, scale_byte] = octet;
  Octet values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t both = (codes >> 8 * i & 0xf) | (codes >> (8 * i + 4) & 0xf) << 16;
    reinterpret_cast<uint32_t&>(values.pairs[i]) = (both << 12 & 0x80008000) | (both << 6 & 0x01c001c0);
  }
  return values * 0x1p126F * scale_value(scale_byte);
}

// Writes two neighbouring octets to an operand of such groups.
template <class Group>
TS_DEVICE void store_pair(const TokenOperand& operand, int row, int column, CodedOctet low, CodedOctet high) {
  if constexpr (cuda::std::is_same_v<Group, CodedGroup>) {
    store_coded(operand, row, column, low);
    store_coded(operand, row, column + kOctetColumns, high);
  } else {
    store_chunks(operand, row, column, dequantized(low), dequantized(high));
  }
}

// Writes one lane's share of a block.
TS_DEVICE void store_codes(const PaddedCodes& out, int expert, int row, int column, const Octet& octet,
                           const BlockQuantizer& quantizer) {
  *reinterpret_cast<uint32_t*>(out.codes + out.code_index(expert, row, column)) = quantizer.codes(octet);
  if (column % kBlockColumns == 0) {
    out.scales[out.scale_index(expert, row, column / kBlockColumns)] = quantizer.scale_byte();
  }
}

}  // namespace tilesieve::moe
