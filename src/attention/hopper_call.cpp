#include "attention/hopper_call.h"

#include <utility>

#include "runtime/check.h"

namespace tilesieve::attention::hopper {
namespace {

constexpr int kColumnBytes = 2;
constexpr int kChunkBytes = 16;
constexpr int kChunkColumns = kChunkBytes / kColumnBytes;

int input_bytes(const Problem& problem) { return problem.fp8 ? 1 : kColumnBytes; }

}  // namespace

std::optional<AlignedRows> rows_in_place(const Operand& operand, OperandShape shape, int element_bytes) {
  // An axis of extent 1 may carry any stride, and the copy engine checks it all the same.
  const auto bytes = [&](int extent, std::int64_t stride) {
    return (extent > 1 ? stride : shape.channels) * element_bytes;
  };
  const AlignedRows rows = {operand.data, bytes(shape.batch, operand.batch_stride),
                            bytes(shape.tokens, operand.token_stride),
                            bytes(shape.heads, operand.head_stride)};
  const auto followed = [](std::int64_t stride) { return stride > 0 && stride % kChunkBytes == 0; };
  const bool usable = runtime::is_aligned(operand.data, kChunkBytes) && operand.channel_stride == 1 &&
                      followed(rows.batch_stride) && followed(rows.token_stride) &&
                      followed(rows.head_stride) && std::in_range<std::uint32_t>(rows.token_stride);
  return usable ? std::optional(rows) : std::nullopt;
}

void require_writable(const char* name, const Placed& output) {
  runtime::require(!output.copied, name, " starts at ", output.source.data,
                   ", but must be aligned to 16 bytes");
}

void require_writable(const char* name, const PlacedKeys& output) {
  require_writable(name, output.main);
  require_writable(name, output.extra);
}

Call::Call(const Problem& problem, void* workspace, Stream stream)
    : problem(problem),
      device(runtime::device(problem.device.device_id)),
      stream(stream),
      carver(workspace),
      q(place_like_q(problem.q, problem.head_size, input_bytes(problem))),
      k(place_like_k(problem.k, problem.extra_k, problem.head_size, input_bytes(problem))),
      v(place_like_k(problem.v, problem.extra_v, problem.value_size, input_bytes(problem))) {}

Placed Call::place_like_q(const Operand& operand, int size, int element_bytes) {
  return place(operand, {problem.batch, problem.query_length, problem.heads, size}, element_bytes);
}

PlacedKeys Call::place_like_k(const Operand& operand, const Operand& extra, int size, int element_bytes) {
  return {
      place(operand, {problem.batch, problem.key_length, problem.kv_heads, size}, element_bytes),
      place(extra, {problem.batch, problem.neighborhood.extra_keys, problem.kv_heads, size}, element_bytes)};
}

Placed Call::place(const Operand& operand, OperandShape shape, int element_bytes) {
  const std::optional<AlignedRows> given = rows_in_place(operand, shape, element_bytes);
  Placed placed = {operand, shape.tokens, shape.heads, shape.channels * element_bytes / kColumnBytes,
                   given.value_or(AlignedRows{operand.data})};
  placed.copied = !given && elements(placed) > 0;
  if (placed.copied) {
    const std::int64_t row = std::int64_t{placed.columns} * kColumnBytes;
    placed.rows = {carver.take<std::uint16_t>(elements(placed)), row * shape.heads * shape.tokens,
                   row * shape.heads, row};
  }
  return placed;
}

void Call::fetch(const Placed& operand) const {
  if (!operand.copied) return;
  const auto& [data, batch, token, head, channel] = operand.source;
  const std::int64_t chunks = elements(operand) / kChunkColumns;
  launch({.pass = PassVariant::Pass::kGather}, blocks_for(chunks),
         GatherParams{static_cast<const std::uint16_t*>(data), operand.rows.data, batch, token, head, channel,
                      chunks, operand.columns / kChunkColumns, operand.tokens, operand.heads});
}

void Call::fetch_inputs() const {
  for (const Placed* input : {&q, &k.main, &v.main, &k.extra, &v.extra}) fetch(*input);
}

void Call::zero(const Placed& output) const {
  runtime::zero_async(output.rows.data, static_cast<std::size_t>(elements(output) * kColumnBytes), stream);
}

}  // namespace tilesieve::attention::hopper
