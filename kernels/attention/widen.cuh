// Turns e4m3 operands into bfloat16, times their descale factors. Each row of the grid takes one operand.
#pragma once

#include <cuda_fp8.h>

#include "attention/widen_params.h"
#include "common/numbers.cuh"

namespace tilesieve {

// Eight channels, or `count` and then zeros.
TS_DEVICE uint64_t load_e4m3(const char* first, int64_t stride, int count) {
  if (stride == 1 && count >= 8 && reinterpret_cast<uint64_t>(first) % 8 == 0)
    return *reinterpret_cast<const uint64_t*>(first);
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) bytes |= uint64_t{static_cast<unsigned char>(first[i * stride])} << 8 * i;
  }
  return bytes;
}

__global__ void __launch_bounds__(kPassThreads) attention_widen(const __grid_constant__ WidenParams params) {
  const WidenedOperand& operand = params.operands[blockIdx.y];
  const int64_t threads = int64_t{gridDim.x} * kPassThreads;
  for (int64_t chunk = int64_t{blockIdx.x} * kPassThreads + threadIdx.x; chunk < operand.chunks();
       chunk += threads) {
    const WidenedOperand::Row row = operand.row(chunk / operand.row_chunks());
    const int channel = chunk % operand.row_chunks() * WidenedOperand::kChunk;
    const int64_t stride = operand.source.first.channel_stride;
    const uint64_t bytes =
        load_e4m3(row.source + channel * stride, stride, operand.source.first.size - channel);
    const auto pair = [&](int index) {
      const auto narrow = static_cast<__nv_fp8x2_storage_t>(bytes >> 16 * index);
      const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(narrow, __NV_E4M3));
      return pack_pair<BFloat16>(values.x * row.factor, values.y * row.factor);
    };
    reinterpret_cast<uint4*>(operand.copy)[chunk] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace tilesieve
