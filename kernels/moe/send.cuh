// Packs the rows that a rank sends to the owners of its tokens' experts.
#pragma once

#include "common/overlap.cuh"
#include "moe/params.h"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

// A block of whole warps for each row.
__global__ void __launch_bounds__(kPassThreads) pack_rows(const __grid_constant__ Departures departures) {
  await_previous_kernel();
  admit_next_kernel();
  const RowFormat format = departures.format;
  const int row = blockIdx.x;
  const int token = departures.token(row);
  const float global_scale = departures.sources[row].scale;

  // Lanes past the end of the row go along, which keeps the warp whole for its shuffles.
  for (int first = 0; first < format.columns; first += blockDim.x * kOctetColumns) {
    const int column = first + threadIdx.x * kOctetColumns;
    const bool in_row = column < format.columns;
    const Octet octet = in_row ? load_octet(departures.x, token, column) : Octet{};
    unsigned char* values = departures.rows + format.values_at(row, column);
    if (format.quantized) {
      const BlockQuantizer quantizer(block_peak(octet), global_scale);
      if (in_row) *reinterpret_cast<uint32_t*>(values) = quantizer.codes(octet);
      if (column % kBlockColumns == 0 && column < format.padded_columns()) {
        departures.rows[format.scale_at(row, column)] = in_row ? quantizer.scale_byte() : 0;
      }
    } else if (in_row) {
      store_octet(values, octet);
    }
  }
}

}  // namespace tilesieve::moe
