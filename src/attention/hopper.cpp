#include "attention/hopper.h"

#include <algorithm>
#include <utility>

#include "attention/hopper_plan.h"
#include "attention/pass_params.h"
#include "runtime/carver.h"
#include "runtime/check.h"
#include "runtime/tensor_map.h"

namespace tilesieve::attention::hopper {
namespace {

using runtime::require;
using Pass = PassVariant::Pass;

constexpr std::int64_t kElementBytes = 2;
constexpr std::int64_t kChunkBytes = 16;
constexpr std::int64_t kChunkElements = kChunkBytes / kElementBytes;
constexpr int kSlabColumns = 64;
constexpr int kStoreRows = 16;  // each warp stores its own

const runtime::Device& serving_device(const Problem& problem) {
  const runtime::Device& device = runtime::device(problem.device.device_id);
  require<Unsupported>(device.compute_capability == 90, "attention needs a Hopper GPU (sm_90), but ",
                       problem.device, " is ", device.name, " (sm_", device.compute_capability, ")");
  require<Unsupported>(runtime::element_bytes(problem.element) == kElementBytes, "q is ", problem.element,
                       ", but attention on the GPU takes float16 or bfloat16");
  require<Unsupported>(
      (problem.head_size == 64 || problem.head_size == 128) && problem.value_size == problem.head_size,
      "the head size is ", problem.head_size, " and the value size ", problem.value_size,
      ", but attention on the GPU takes 64 for both or 128 for both");
  return device;
}

// An operand with its extents. If the copy engine cannot follow it, `rows` is a copy's place in the
// workspace.
struct Placed {
  Operand source;
  int tokens;
  int heads;
  AlignedRows rows;
  bool copied;
};

// What the two directions share.
class Call {
 public:
  Call(const Problem& problem, Direction direction, void* workspace, Stream stream)
      : problem(problem),
        device(serving_device(problem)),
        plan(make_plan(problem, direction, {device.sm_count, device.l2_bytes})),
        stream(stream),
        carver(workspace),
        q(place_like_q(problem.q)),
        k(place_like_k(problem.k)),
        v(place_like_k(problem.v)) {}

  std::size_t workspace_bytes() const { return carver.bytes(); }

 protected:
  Placed place_like_q(const Operand& operand) { return place(operand, problem.query_length, problem.heads); }
  Placed place_like_k(const Operand& operand) { return place(operand, problem.key_length, problem.kv_heads); }

  std::int64_t elements(int tokens, int heads) const {
    return std::int64_t{problem.batch} * tokens * heads * problem.head_size;
  }
  std::int64_t query_rows() const {
    return std::int64_t{problem.batch} * problem.heads * problem.query_length;
  }
  Sinks sinks() const { return {static_cast<const float*>(problem.sink), problem.sink_stride}; }

  // Copies the operand if it was given a place in the workspace.
  void fetch(const Placed& operand) const {
    if (!operand.copied) return;
    const auto& [data, batch, token, head, channel] = operand.source;
    const std::int64_t chunks = elements(operand.tokens, operand.heads) / kChunkElements;
    launch({.pass = Pass::kGather, .head_size = problem.head_size}, blocks_for(chunks),
           GatherParams{static_cast<const std::uint16_t*>(data), operand.rows.data, batch, token, head,
                        channel, chunks, operand.tokens, operand.heads});
  }

  TensorMap tensor_map(const Placed& operand, int box_tokens) const {
    if (operand.tokens == 0) return {};  // cannot be encoded, and is never read
    const AlignedRows& rows = operand.rows;
    return runtime::make_tensor_map(problem.element, rows.data,
                                    {{problem.head_size, kElementBytes, kSlabColumns},
                                     {operand.tokens, rows.token_stride, box_tokens},
                                     {operand.heads, rows.head_stride, 1},
                                     {problem.batch, rows.batch_stride, 1}});
  }

  void zero(const Placed& output) const {
    const std::int64_t bytes = elements(output.tokens, output.heads) * kElementBytes;
    runtime::zero_async(output.rows.data, static_cast<std::size_t>(bytes), stream);
  }

  static runtime::Grid blocks_for(std::int64_t threads) {
    return {static_cast<unsigned>(ceil_div<std::int64_t>(threads, kPassThreads))};
  }

  template <class Params>
  void launch(const PassVariant& pass, runtime::Grid grid, const Params& params) const {
    runtime::kernel_for(pass, device).launch({.grid = grid, .threads = kPassThreads}, stream, params);
  }

  template <class Params>
  void launch_main(int tickets, const Params& params) const {
    const int cluster = plan.variant.blocks();
    const auto blocks = static_cast<unsigned>(std::min(tickets, device.sm_count / cluster) * cluster);
    runtime::kernel_for(plan.variant, device)
        .launch({.grid = {blocks},
                 .threads = plan.variant.threads(),
                 .shared_bytes = kSm90SharedBytes,
                 .cluster = static_cast<unsigned>(cluster)},
                stream, params);
  }

  const Problem& problem;
  const runtime::Device& device;
  const Plan plan;
  Stream stream;
  runtime::Carver carver;
  const Placed q;
  const Placed k;
  const Placed v;

 private:
  Placed place(const Operand& operand, int tokens, int heads) {
    // An axis of extent 1 may carry any stride, and the copy engine checks it all the same.
    const std::int64_t row = problem.head_size * kElementBytes;
    const auto bytes = [&](int extent, std::int64_t stride) {
      return extent > 1 ? stride * kElementBytes : row;
    };
    const AlignedRows given = {operand.data, bytes(problem.batch, operand.batch_stride),
                               bytes(tokens, operand.token_stride), bytes(heads, operand.head_stride)};
    const auto followed = [](std::int64_t stride) { return stride > 0 && stride % kChunkBytes == 0; };
    const bool usable = runtime::is_aligned(operand.data, kChunkBytes) && operand.channel_stride == 1 &&
                        followed(given.batch_stride) && followed(given.token_stride) &&
                        followed(given.head_stride) && std::in_range<std::uint32_t>(given.token_stride);
    if (usable || elements(tokens, heads) == 0) return {operand, tokens, heads, given, false};
    const AlignedRows copy = {carver.take<std::uint16_t>(elements(tokens, heads)), row * heads * tokens,
                              row * heads, row};
    return {operand, tokens, heads, copy, true};
  }
};

void require_writable(const char* name, const Placed& output) {
  require(!output.copied, name, " starts at ", output.source.data, ", but must be aligned to 16 bytes");
}

class ForwardCall : public Call {
 public:
  ForwardCall(const Problem& problem, void* workspace, Stream stream)
      : Call(problem, Direction::kForward, workspace, stream), next_ticket_(carver.take<int>(1)) {}

  void run(const Results& results) {
    const Placed out = place_like_q(results.out);
    require_writable("out", out);
    if (query_rows() == 0) return;

    const runtime::ContextGuard context(device);
    auto* lse = static_cast<float*>(results.lse.data);
    if (problem.key_length == 0) {
      zero(out);
      launch({.pass = Pass::kKeyless}, blocks_for(query_rows()),
             KeylessParams{lse, sinks(), query_rows(), problem.heads, problem.query_length});
      return;
    }

    for (const Placed* input : {&q, &k, &v}) fetch(*input);
    const TileShape tile = plan.variant.tile();
    runtime::zero_async(next_ticket_, sizeof(int), stream);
    launch_main(plan.schedule.tickets(),
                ForwardParams{.q = tensor_map(q, tile.queries / plan.variant.blocks()),
                              .k = tensor_map(k, tile.keys),
                              .v = tensor_map(v, tile.keys),
                              .out = tensor_map(out, kStoreRows),
                              .mask = problem.mask,
                              .schedule = plan.schedule,
                              .next_ticket = next_ticket_,
                              .lse = lse,
                              .sinks = sinks(),
                              .scores = plan.scores,
                              .heads_per_kv_head = problem.heads / problem.kv_heads});
  }

 private:
  int* const next_ticket_;
};

class BackwardCall : public Call {
 public:
  BackwardCall(const Problem& problem, const Results& results, const Gradients& gradients, void* workspace,
               Stream stream)
      : Call(problem, Direction::kBackward, workspace, stream),
        tile_(plan.variant.tile()),
        out_(place_like_q(results.out)),
        d_out_(place_like_q(gradients.d_out)),
        d_q_(place_like_q(gradients.d_q)),
        d_k_(place_like_k(gradients.d_k)),
        d_v_(place_like_k(gradients.d_v)),
        lse_(row_values(results.lse)),
        d_lse_(row_values(gradients.d_lse)),
        d_sink_(static_cast<float*>(gradients.d_sink)),
        scratch_(carve_scratch()),
        progress_(carver.take<BackwardProgress>(1)),
        warps_done_(carver.take<int>(key_tiles())),
        parts_per_head_(plan.schedule.streams.per_batch / problem.kv_heads),
        dkv_parts_(carver.take<float>(parts_per_head_ > 1 ? 2 * kv_elements() * parts_per_head_ : 0)) {
    require<Unsupported>(!gradients.deterministic,
                         "attention's backward pass on the GPU adds up dQ in no fixed order, so it cannot be "
                         "deterministic; the CPU's is");
    require_writable("d_q", d_q_);
    require_writable("d_k", d_k_);
    require_writable("d_v", d_v_);
  }

  void run() const {
    const runtime::ContextGuard context(device);
    if (query_rows() == 0) {
      zero(d_k_);
      zero(d_v_);
    } else {
      differentiate();
    }
    if (d_sink_ != nullptr) {
      launch({.pass = Pass::kDsink, .query_tile = tile_.queries}, {static_cast<unsigned>(problem.heads)},
             DsinkParams{scratch_, sinks(), d_sink_, problem.batch});
    }
  }

 private:
  static RowValues row_values(const RowOperand& rows) {
    return {static_cast<float*>(rows.data), rows.batch_stride, rows.head_stride, rows.token_stride};
  }

  std::int64_t kv_elements() const { return elements(problem.key_length, problem.kv_heads); }

  int query_tiles() const { return problem.batch * problem.heads * scratch_.tiles; }
  int key_tiles() const { return plan.schedule.streams.count * plan.schedule.tiles; }

  QueryScratch carve_scratch() {
    const int tiles = ceil_div(problem.query_length, tile_.queries);
    const std::int64_t rows = std::int64_t{problem.batch} * problem.heads * tiles * tile_.queries;
    return {carver.take<float>(2 * rows), carver.take<float>(rows * problem.head_size), problem.heads, tiles};
  }

  void differentiate() const {
    for (const Placed* input : {&q, &k, &v, &out_, &d_out_}) fetch(*input);
    launch({Pass::kDelta, problem.element, problem.head_size, tile_.queries},
           {static_cast<unsigned>(query_tiles())},
           DeltaParams{out_.rows, d_out_.rows, lse_, d_lse_, scratch_, problem.query_length,
                       &progress_->next_item,
                       std::int64_t{sizeof(BackwardProgress) / sizeof(int)} + key_tiles()});
    launch_main(std::max(plan.schedule.tickets(), query_tiles()),
                BackwardParams{.q = tensor_map(q, tile_.queries),
                               .k = tensor_map(k, tile_.keys),
                               .v = tensor_map(v, tile_.keys),
                               .d_out = tensor_map(d_out_, tile_.queries),
                               .d_k = tensor_map(d_k_, kStoreRows),
                               .d_v = tensor_map(d_v_, kStoreRows),
                               .d_q = d_q_.rows,
                               .mask = problem.mask,
                               .schedule = plan.schedule,
                               .scratch = scratch_,
                               .progress = progress_,
                               .warps_done = warps_done_,
                               .dkv_parts = parts_per_head_ > 1 ? dkv_parts_ : nullptr,
                               .scores = plan.scores,
                               .scale = static_cast<float>(problem.scale),
                               .heads_per_kv_head = problem.heads / problem.kv_heads});
    if (parts_per_head_ == 1) return;
    const std::int64_t quads = kv_elements() / 4;
    launch({Pass::kDkv, problem.element, problem.head_size}, {blocks_for(quads).x, 2},
           DkvParams{dkv_parts_, d_k_.rows.data, d_v_.rows.data, quads, problem.key_length, problem.kv_heads,
                     parts_per_head_});
  }

  const TileShape tile_;
  const Placed out_;
  const Placed d_out_;
  const Placed d_q_;
  const Placed d_k_;
  const Placed d_v_;
  const RowValues lse_;
  const RowValues d_lse_;
  float* const d_sink_;
  const QueryScratch scratch_;
  BackwardProgress* const progress_;
  int* const warps_done_;  // right behind progress_, so that the two are zeroed as one
  const int parts_per_head_;
  float* const dkv_parts_;
};

}  // namespace

std::size_t forward_workspace(const Problem& problem) {
  return ForwardCall(problem, nullptr, nullptr).workspace_bytes();
}

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  ForwardCall(problem, workspace.data, stream).run(results);
}

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients) {
  return BackwardCall(problem, results, gradients, nullptr, nullptr).workspace_bytes();
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream) {
  BackwardCall(problem, results, gradients, workspace.data, stream).run();
}

}  // namespace tilesieve::attention::hopper
