#include "attention/hopper.h"

#include <algorithm>
#include <utility>

#include "attention/gpu_arguments.h"
#include "attention/hopper_maps.h"
#include "attention/hopper_plan.h"
#include "runtime/carver.h"
#include "runtime/check.h"
#include "runtime/settings.h"

namespace tilesieve::attention::hopper {
namespace {

using runtime::require;
using Pass = PassVariant::Pass;

constexpr std::int64_t kElementBytes = 2;
constexpr std::int64_t kChunkBytes = 16;
constexpr std::int64_t kChunkElements = kChunkBytes / kElementBytes;
constexpr int kStoreRows = 16;  // each warp stores its own

// What the two directions share.
class Call {
 public:
  Call(const Problem& problem, Direction direction, void* workspace, Stream stream)
      : problem(problem),
        device(runtime::device(problem.device.device_id)),
        plan(make_plan(problem, direction, {device.sm_count, device.l2_bytes})),
        stream(stream),
        carver(workspace),
        q(place_like_q(problem.q)),
        k(place_like_k(problem.k, problem.extra_k)),
        v(place_like_k(problem.v, problem.extra_v)) {}

  std::size_t workspace_bytes() const { return carver.bytes(); }

 protected:
  Placed place_like_q(const Operand& operand) { return place(operand, problem.query_length, problem.heads); }
  PlacedKeys place_like_k(const Operand& operand, const Operand& extra) {
    return {place(operand, problem.key_length, problem.kv_heads),
            place(extra, problem.neighborhood.extra_keys, problem.kv_heads)};
  }

  std::int64_t elements(int tokens, int heads) const {
    return std::int64_t{problem.batch} * tokens * heads * problem.head_size;
  }
  std::int64_t query_rows() const {
    return std::int64_t{problem.batch} * problem.heads * problem.query_length;
  }

  // Copies the operand if it was given a place in the workspace.
  void fetch(const Placed& operand) const {
    if (!operand.copied) return;
    const auto& [data, batch, token, head, channel] = operand.source;
    const std::int64_t chunks = elements(operand.tokens, operand.heads) / kChunkElements;
    launch({.pass = Pass::kGather, .head_size = problem.head_size}, blocks_for(chunks),
           GatherParams{static_cast<const std::uint16_t*>(data), operand.rows.data, batch, token, head,
                        channel, chunks, operand.tokens, operand.heads});
  }

  void fetch_inputs() const {
    for (const Placed* input : {&q, &k.main, &v.main, &k.extra, &v.extra}) fetch(*input);
  }

  // Calls `use` with the maker of tensor maps for the problem's kind of mask.
  template <class Use>
  void with_maps(Use use) const {
    if (problem.mask_kind == MaskKind::kNeighborhood) return use(GridMaps{problem, plan.boxes});
    use(SequenceMaps{problem, problem.mask});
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
  const PlacedKeys k;
  const PlacedKeys v;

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

void require_writable(const char* name, const PlacedKeys& output) {
  require_writable(name, output.main);
  require_writable(name, output.extra);
}

template <class Maps>
using MasksOf = std::remove_cvref_t<decltype(Maps::mask)>;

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
             KeylessParams{lse, sinks(problem), query_rows(), problem.heads, problem.query_length});
      return;
    }

    fetch_inputs();
    const TileShape tile = plan.variant.tile();
    runtime::zero_async(next_ticket_, sizeof(int), stream);
    with_maps([&]<class Maps>(const Maps& maps) {
      launch_main(plan.schedule.tickets(),
                  ForwardParams<MasksOf<Maps>>{.q = maps.of_queries(q, tile.queries / plan.variant.blocks()),
                                               .k = maps.of_keys(k, tile.keys),
                                               .v = maps.of_keys(v, tile.keys),
                                               .out = maps.of_queries(out, kStoreRows),
                                               .mask = maps.mask,
                                               .schedule = plan.schedule,
                                               .next_ticket = next_ticket_,
                                               .lse = lse,
                                               .sinks = sinks(problem),
                                               .scores = plan.scores,
                                               .heads_per_kv_head = problem.heads / problem.kv_heads});
    });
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
        d_k_(place_like_k(gradients.d_k, gradients.d_extra_k)),
        d_v_(place_like_k(gradients.d_v, gradients.d_extra_v)),
        lse_(row_values(results.lse)),
        d_lse_(row_values(gradients.d_lse)),
        d_sink_(static_cast<float*>(gradients.d_sink)),
        scratch_(carve_scratch()),
        progress_(carver.take<BackwardProgress>(1)),
        warps_done_(carver.take<int>(key_tiles())),
        parts_per_head_(plan.schedule.streams.per_batch / problem.kv_heads),
        dkv_parts_(carver.take<float>(parts_per_head_ > 1 ? 2 * kv_elements() * parts_per_head_ : 0)) {
    require_writable("d_q", d_q_);
    require_writable("d_k", d_k_);
    require_writable("d_v", d_v_);
  }

  void run() const {
    const runtime::ContextGuard context(device);
    if (query_rows() == 0) {
      for (const Placed* output : {&d_k_.main, &d_v_.main, &d_k_.extra, &d_v_.extra}) zero(*output);
    } else {
      with_maps([&](const auto& maps) { differentiate(maps); });
    }
    if (d_sink_ != nullptr) {
      launch({.pass = Pass::kDsink, .query_tile = tile_.queries}, {static_cast<unsigned>(problem.heads)},
             DsinkParams{scratch_, sinks(problem), d_sink_, problem.batch});
    }
  }

 private:
  std::int64_t kv_elements() const { return elements(problem.key_length, problem.kv_heads); }

  int query_tiles() const { return problem.batch * problem.heads * scratch_.tiles; }
  int key_tiles() const { return plan.schedule.streams.count * plan.schedule.tiles; }

  QueryScratch carve_scratch() {
    const int tiles = plan.query_tiles;
    const std::int64_t rows = std::int64_t{problem.batch} * problem.heads * tiles * tile_.queries;
    return {carver.take<float>(2 * rows), carver.take<float>(rows * problem.head_size), problem.heads, tiles};
  }

  template <class Maps>
  void differentiate(const Maps& maps) const {
    using Masks = MasksOf<Maps>;
    fetch_inputs();
    fetch(out_);
    fetch(d_out_);
    launch(
        {Pass::kDelta, problem.element, problem.head_size, tile_.queries, kIsOnGrid<Masks>},
        {static_cast<unsigned>(query_tiles())},
        DeltaParams<Masks>{out_.rows, d_out_.rows, lse_, d_lse_, scratch_, maps.mask, &progress_->next_item,
                           std::int64_t{sizeof(BackwardProgress) / sizeof(int)} + key_tiles()});
    launch_main(std::max(plan.schedule.tickets(), query_tiles()),
                BackwardParams<Masks>{.q = maps.of_queries(q, tile_.queries),
                                      .k = maps.of_keys(k, tile_.keys),
                                      .v = maps.of_keys(v, tile_.keys),
                                      .d_out = maps.of_queries(d_out_, tile_.queries),
                                      .d_k = maps.of_keys(d_k_, kStoreRows),
                                      .d_v = maps.of_keys(d_v_, kStoreRows),
                                      .d_q = d_q_.rows,
                                      .mask = maps.mask,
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
           DkvParams{dkv_parts_, d_k_.main.rows.data, d_v_.main.rows.data, quads, problem.key_length,
                     problem.kv_heads, parts_per_head_});
  }

  const TileShape tile_;
  const Placed out_;
  const Placed d_out_;
  const Placed d_q_;
  const PlacedKeys d_k_;
  const PlacedKeys d_v_;
  const RowValues lse_;
  const RowValues d_lse_;
  float* const d_sink_;
  const QueryScratch scratch_;
  BackwardProgress* const progress_;
  int* const warps_done_;  // right behind progress_, so that the two are zeroed as one
  const int parts_per_head_;
  float* const dkv_parts_;
};

// With fewer keys for each query, the warp-level kernels were measured to be quicker. They gain most in the
// backward pass, where they have no sums of dQ to move.
int fewest_keys(const Problem& problem, Direction direction) {
  const bool forward = direction == Direction::kForward;
  if (problem.neighborhood.rank() == 1) return forward ? 64 : 160;
  if (problem.head_size == 64) return forward ? 96 : 160;
  return forward ? 25 : 100;
}

bool serves_grid(const Problem& problem, Direction direction) {
  constexpr int kMostTokens = 1 << 23;  // each may start a tile, whose slots need numbers
  const Neighborhood& grid = problem.neighborhood;
  // A tensor map has one extent for all dilation groups.
  const bool even_groups =
      std::ranges::all_of(grid.axes, [](const WindowAxis& axis) { return axis.length % axis.dilation == 0; });
  return even_groups && problem.bias == nullptr && std::max(grid.tokens(), grid.extra_keys) <= kMostTokens &&
         grid.window_keys() + grid.extra_keys >= fewest_keys(problem, direction);
}

bool serves(const Problem& problem, Direction direction) {
  return runtime::device(problem.device.device_id).compute_capability == 90 &&
         !runtime::warp_level_forced() && runtime::element_bytes(problem.element) == kElementBytes &&
         !problem.fp8 && problem.maxima_block == 0 && problem.mask.blocks.data == nullptr &&
         (problem.head_size == 64 || problem.head_size == 128) && problem.value_size == problem.head_size &&
         (problem.mask_kind != MaskKind::kNeighborhood || serves_grid(problem, direction));
}

}  // namespace

bool serves(const Problem& problem) { return serves(problem, Direction::kForward); }

// dQ is added up in no fixed order.
bool serves(const Problem& problem, const Gradients& gradients) {
  return serves(problem, Direction::kBackward) && !gradients.deterministic;
}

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
