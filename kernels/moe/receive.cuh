// Takes the gather's place for tokens that other ranks sent: copies each ticket's row into a TokenOperand.
#pragma once

#include "common/overlap.cuh"
#include "moe/params.h"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

// Both give zeros past the end of the row.
TS_DEVICE CodedOctet load_coded(const Arrivals& arrivals, int row, int column) {
  const RowFormat format = arrivals.format;
  if (column >= format.columns) return {};
  return {*reinterpret_cast<const uint32_t*>(arrivals.rows + format.values_at(row, column)),
          arrivals.rows[format.scale_at(row, column)]};
}

TS_DEVICE Octet load_octet(const Arrivals& arrivals, int row, int column) {
  if (column >= arrivals.format.columns) return {};
  return load_octet(
      reinterpret_cast<const BFloat16Bits*>(arrivals.rows + arrivals.format.values_at(row, column)));
}

// A block for each ticket.
template <class Group>
__global__ void __launch_bounds__(kPassThreads) receive(const __grid_constant__ ReceiveParams params) {
  const Arrivals& arrivals = params.arrivals;
  await_previous_kernel();
  admit_next_kernel();
  const int ticket = blockIdx.x;
  const int target = params.route_rows[ticket];
  if (target == kNoRow) return;

  const int row = arrivals.row(ticket);
  const int columns = arrivals.format.padded_columns();
  for (int column = threadIdx.x * kChunkSpan; column < columns; column += blockDim.x * kChunkSpan) {
    const int next = column + kOctetColumns;
    if (arrivals.format.quantized) {
      store_pair<Group>(params.out, target, column, load_coded(arrivals, row, column),
                        load_coded(arrivals, row, next));
    } else {
      store_chunks(params.out, target, column, load_octet(arrivals, row, column),
                   load_octet(arrivals, row, next));
    }
  }
}

}  // namespace tilesieve::moe
