// Packs and unpacks weights on either device.
#include "moe/packing.h"

#include <algorithm>
#include <vector>

#include "moe/checks.h"
#include "moe/pack.h"
#include "runtime/check.h"
#include "runtime/host_tensor.h"
#include "runtime/parallel.h"

namespace tilesieve {
namespace moe::packing {
namespace {

using runtime::concat;
using runtime::data;
using runtime::require;
using runtime::size;

// To a byte, in a checkpoint and packed alike.
constexpr int kColumnsPerValue = 4;
constexpr int kColumnsPerMask = 16;

struct Variant {
  bool to_packed;
  bool native;

  auto operator<=>(const Variant&) const = default;

  runtime::KernelSpec spec() const {
    return {.name = concat(to_packed ? "moe_pack" : "moe_unpack", native ? ".native" : ""),
            .source = "#include \"moe/pack.cuh\"\n",
            .entry = concat("tilesieve::moe::repack<", to_packed, ',', native, '>')};
  }
};

Repacking checked_job(const SparseWeights& weights, const PackedWeights& packed) {
  const DLDevice device = checked_device("values", weights.values);
  const int experts = checked_expert_count("packed", packed);
  const auto bytes = [&](const char* name, const Tensor& tensor, int columns_per_byte) {
    require(tensor.dtype.bits == 8 && tensor.dtype.lanes == 1, name, " has dtype ", tensor.dtype,
            ", but must have one byte an element");
    check_array(name, tensor, device, tensor.dtype,
                {experts, packed.rows, packed.columns / columns_per_byte});
    return data<unsigned char>(tensor);
  };
  const PackedMatrix matrix = checked_matrix("packed", packed, device, experts);
  return {.values = bytes("values", weights.values, kColumnsPerValue),
          .mask = bytes("mask", weights.mask, kColumnsPerMask),
          .scales = bytes("scales", weights.scales, kBlockColumns),
          .packed_codes = data<Codes>(packed.codes),
          .packed_positions = data<Positions>(packed.positions),
          .packed_scales = data<Scales>(packed.scales),
          .rows = static_cast<int>(packed.rows),
          .blocks = static_cast<int>(packed.columns / kBlockColumns),
          .panels = matrix.panels,
          .steps = matrix.steps};
}

// Names the first byte that is not `legal`.
template <class Legal>
void check_bytes(const char* name, const Tensor& tensor, Stream stream, Legal legal, const char* rule) {
  constexpr std::int64_t kChunk = 1 << 18;
  const runtime::HostTensor host(tensor, stream);
  const auto* bytes = data<const unsigned char>(host.tensor());
  const std::int64_t count = runtime::element_count(tensor);

  std::vector<unsigned char> faulty(ceil_div(count, kChunk));
  runtime::parallel_for(std::ssize(faulty), [&](std::int64_t chunk, int /*worker*/) {
    unsigned char any = 0;  // a loop that never leaves early is vectorised
    const std::int64_t end = std::min(count, (chunk + 1) * kChunk);
    for (std::int64_t i = chunk * kChunk; i < end; ++i) any |= legal(bytes[i]) ? 0 : 1;
    faulty[chunk] = any;
  });
  if (std::ranges::count(faulty, 1) == 0) return;

  const std::int64_t at = std::find_if_not(bytes, bytes + count, legal) - bytes;
  const std::int64_t row = at / size(tensor, 2);
  runtime::fail(name, "[", row / size(tensor, 1), ", ", row % size(tensor, 1), ", ", at % size(tensor, 2),
                "] is 0x", std::hex, int{bytes[at]}, ", but ", rule);
}

void check_contents(const SparseWeights& weights, Stream stream) {
  const auto two_bits_a_nibble = [](unsigned char mask) {
    const unsigned char halves = (mask & 0x55) + (mask >> 1 & 0x55);
    return (halves & 0x33) + (halves >> 2 & 0x33) == 0x22;
  };
  check_bytes("mask", weights.mask, stream, two_bits_a_nibble,
              "each nibble must have exactly two bits set, for the two pairs of four that survive");
  const auto is_scale = [](unsigned char scale) { return scale < 0x7f; };
  check_bytes("scales", weights.scales, stream, is_scale,
              "an e4m3 scale must be neither NaN nor negative: at most 0x7e");
}

template <bool kToPacked, bool kNative>
void run_in_order(const Repacking& job, const PackedWeights& packed, Stream stream) {
  const std::int64_t panels = size(packed.codes, 0) * job.panels;
  if (!on_cpu(packed.codes.device)) {
    runtime::kernel_for(Variant{kToPacked, kNative}, runtime::device(packed.codes.device.device_id))
        .launch({.grid = {static_cast<unsigned>(panels * job.steps)}, .threads = Repacking::kTileTwins},
                stream, job);
    return;
  }
  runtime::parallel_for(panels, [&](std::int64_t panel, int /*worker*/) {
    const Repacking own = job;  // which stores of bytes cannot alias
    for (int step = 0; step < own.steps; ++step) {
      const Repacking::Tile tile = own.tile(panel * own.steps + step);
      for (int twin = 0; twin < Repacking::kTileTwins; ++twin) own.convert<kToPacked, kNative>(tile, twin);
    }
  });
}

template <bool kToPacked>
void run(const Repacking& job, const PackedWeights& packed, Stream stream) {
  const bool native = packed.order == WeightOrder::kNativeFp4;
  (native ? run_in_order<kToPacked, true> : run_in_order<kToPacked, false>)(job, packed, stream);
}

}  // namespace

std::vector<runtime::KernelSpec> kernel_specs(int /*compute_capability*/) {
  return {Variant{true, false}.spec(), Variant{false, false}.spec(), Variant{true, true}.spec(),
          Variant{false, true}.spec()};
}

}  // namespace moe::packing

PackedShapes packed_shapes(std::int64_t experts, std::int64_t rows, std::int64_t columns) {
  moe::check_matrix_size("the matrix", experts, rows, columns);
  const std::int64_t padded_rows = ceil_div<std::int64_t>(rows, moe::kPanelRows) * moe::kPanelRows;
  const std::int64_t padded_columns = ceil_div<std::int64_t>(columns, moe::kStepColumns) * moe::kStepColumns;
  return {.codes = {experts, padded_rows, padded_columns / moe::packing::kColumnsPerValue},
          .positions = {experts, padded_rows, padded_columns / moe::packing::kColumnsPerMask},
          .scales = {experts, padded_rows, padded_columns / moe::kBlockColumns}};
}

void pack_weights(const SparseWeights& weights, const PackedWeights& packed, Stream stream) {
  const moe::Repacking job = moe::packing::checked_job(weights, packed);
  const DLDevice device = weights.values.device;
  if (moe::on_cpu(device) || runtime::debug_can_read(device, stream))
    moe::packing::check_contents(weights, stream);
  moe::packing::run<true>(job, packed, stream);
}

void unpack_weights(const PackedWeights& packed, const SparseWeights& weights, Stream stream) {
  moe::packing::run<false>(moe::packing::checked_job(weights, packed), packed, stream);
}

}  // namespace tilesieve
