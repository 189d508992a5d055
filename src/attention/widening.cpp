#include "attention/widening.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "attention/checks.h"
#include "runtime/e4m3.h"
#include "runtime/halves.h"
#include "runtime/parallel.h"

namespace tilesieve::attention {
namespace {

constexpr auto kE4m3Values = [] {
  std::array<float, 256> values{};
  for (unsigned byte = 0; byte < values.size(); ++byte) values[byte] = runtime::from_e4m3(byte);
  return values;
}();

void widen_on_cpu(const WidenedOperand& operand) {
  constexpr std::int64_t kRowsPerTask = 512;
  const HeadRows& layout = operand.source.first;
  runtime::parallel_for(ceil_div(operand.rows, kRowsPerTask), [&](std::int64_t task, int /*worker*/) {
    const std::int64_t end = std::min((task + 1) * kRowsPerTask, operand.rows);
    for (std::int64_t index = task * kRowsPerTask; index < end; ++index) {
      const auto [source, factor] = operand.row(index);
      std::uint16_t* copy = operand.copy + index * operand.row_chunks() * WidenedOperand::kChunk;
      for (int channel = 0; channel < layout.size; ++channel) {
        const float value = kE4m3Values[static_cast<unsigned char>(source[channel * layout.channel_stride])];
        copy[channel] = std::bit_cast<std::uint16_t>(runtime::BFloat16(value * factor));
      }
    }
  });
}

}  // namespace

runtime::KernelSpec WidenVariant::spec() {
  return {"attention_widen", "#include \"attention/widen.cuh\"\n", "tilesieve::attention_widen"};
}

Widening::Widening(const Problem& narrow, runtime::Carver& carver) : problem_(narrow) {
  const auto replace = [&](Operand& operand, OperandShape shape, const Descale& descale) {
    WidenedOperand& widened = params_.operands[operands_++];
    widened = {.source = {{static_cast<char*>(operand.data), operand.token_stride, operand.channel_stride,
                           shape.channels},
                          operand.batch_stride,
                          operand.head_stride},
               .descale = descale,
               .rows = std::int64_t{shape.batch} * shape.tokens * shape.heads,
               .tokens = shape.tokens,
               .heads = shape.heads};
    const std::int64_t pitch = std::int64_t{widened.row_chunks()} * WidenedOperand::kChunk;
    widened.copy = carver.take<std::uint16_t>(widened.rows * pitch);
    operand = {widened.copy, pitch * shape.heads * shape.tokens, pitch * shape.heads, pitch, 1};
  };
  const Descales descales = narrow.fp8.value_or(Descales{});
  problem_.fp8.reset();
  replace(problem_.q, {narrow.batch, narrow.query_length, narrow.heads, narrow.head_size}, descales.q);
  replace(problem_.k, key_shape(narrow, narrow.key_length), descales.k);
  replace(problem_.v, value_shape(narrow, narrow.key_length), descales.v);
  if (const int extra = narrow.neighborhood.extra_keys; extra > 0) {
    replace(problem_.extra_k, key_shape(narrow, extra), descales.k);
    replace(problem_.extra_v, value_shape(narrow, extra), descales.v);
  }
}

void Widening::run(Stream stream) const {
  const std::span operands(params_.operands, operands_);
  if (problem_.device.device_type == kDLCPU) {
    std::ranges::for_each(operands, widen_on_cpu);
    return;
  }
  constexpr std::int64_t kMostBlocksPerSm = 32;
  const runtime::Device& device = runtime::device(problem_.device.device_id);
  const std::int64_t chunks = std::ranges::max(operands, {}, &WidenedOperand::chunks).chunks();
  const auto blocks =
      std::min(ceil_div<std::int64_t>(chunks, kPassThreads), kMostBlocksPerSm * device.sm_count);
  runtime::kernel_for(WidenVariant{}, device)
      .launch({.grid = {static_cast<unsigned>(blocks), operands_}, .threads = kPassThreads}, stream, params_);
}

}  // namespace tilesieve::attention
