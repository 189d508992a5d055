// Turns a checked description into the steps of kernels/masks/steps.h, and runs them on the mask's device.
#include <algorithm>
#include <numeric>

#include "masks/check.h"
#include "masks/cpu.h"
#include "masks/gpu.h"
#include "masks/prepared.h"
#include "masks/values.h"
#include "runtime/check.h"

namespace tilesieve::masks {
namespace {

using runtime::require;
using runtime::shape;

Band band(bool causal, const Window& window) {
  const auto reach = [](Window::Side side) { return at_most(side.value_or(kMaxTokens), kMaxTokens); };
  return {causal, reach(window.left), reach(window.right)};
}

int last_size(const Tensor& tensor) { return static_cast<int>(size_from_end(tensor, 1)); }

Planes planes_of(const Mask& mask) {
  return {.storage = runtime::data<int>(mask.storage),
          .count = static_cast<int>(mask.storage.shape[0] * mask.storage.shape[1]),
          .heads = static_cast<int>(mask.storage.shape[1]),
          .query_length = static_cast<int>(mask.query_length),
          .key_length = static_cast<int>(mask.key_length)};
}

// The batch entries and heads that the storage and the blocks together tell apart.
std::array<int64_t, 2> distinct_masks(const Mask& mask) {
  const int64_t batch = mask.storage.shape[0];
  const int64_t heads = mask.storage.shape[1];
  if (!mask.blocks) return {batch, heads};
  return {batch == 1 ? size_from_end(*mask.blocks, 4) : batch,
          std::lcm(heads, size_from_end(*mask.blocks, 3))};
}

// Runner is Cpu or Gpu.
template <class Runner>
class Preparation {
 public:
  Preparation(const Runner& runner, const Planes& planes, Workspace workspace)
      : runner_(runner), planes_(planes), workspace_(workspace) {}

  void operator()(const Intervals& mask) const {
    apply(IntervalRule{integers(mask.bounds, 4), last_size(mask.bounds), mask.causal});
  }

  void operator()(const Documents& mask) const {
    const auto apply_with = [&]<class Locator>(const Locator& locator) {
      apply(DocumentRule<Locator>{locator, band(mask.causal, mask.window), {.keep = integers(mask.keep, 2)}});
    };
    if (mask.lengths) apply_with(sum_lengths(integers(*mask.lengths, 2), last_size(*mask.lengths), 1));
    if (mask.offsets)
      apply_with(OffsetTable{integers(*mask.offsets, 2), last_size(*mask.offsets) - 1, tokens()});
    if (mask.position_ids) apply_with(mark_starts(integers(*mask.position_ids, 2)));
  }

  void operator()(const SlidingWindow& mask) const {
    apply(WindowRule{.band = band(mask.causal, mask.window),
                     .global_tokens = at_most(mask.global_tokens, tokens())});
  }

  void operator()(const PrefixLm& mask) const {
    const OffsetTable table = sum_lengths(integers(mask.lengths, 2), last_size(mask.lengths), 1);
    apply(PrefixRule{table, integers(mask.prefix_lengths, 2)});
  }

  void operator()(const SharedPrompt& mask) const {
    const int groups = static_cast<int>(size_from_end(mask.groups, 2));
    const int parts = last_size(mask.groups);
    apply(SharedPromptRule{sum_lengths(integers(mask.groups, 3), groups, parts), parts});
  }

  void operator()(const KeyPadding& mask) const {
    apply(WindowRule{.band = band(mask.causal, mask.window),
                     .padding = {integers(mask.keep, 2), integers(mask.lengths, 1)}});
  }

  void operator()(const Selection& mask) const {
    apply(SelectionRule{planes_of(mask.source), integers(mask.queries, 1), integers(mask.keys, 2)});
  }

 private:
  int tokens() const { return planes_.key_length; }
  int batch() const { return planes_.count / planes_.heads; }

  OffsetTable sum_lengths(const IntegerView& lengths, int groups, int group) const {
    const SumLengths step = {lengths, batch(),  groups * group,
                             group,   tokens(), static_cast<int*>(workspace_.data)};
    runner_.run(step);
    return step.table();
  }

  StartBitmap mark_starts(const IntegerView& position_ids) const {
    const StartBitmap bitmap = {static_cast<uint32_t*>(workspace_.data), tokens()};
    runner_.run(MarkStarts{position_ids, batch(), bitmap});
    return bitmap;
  }

  template <class Rule>
  void apply(const Rule& rule) const {
    runner_.run(WriteBounds<Rule>{rule, planes_});
    runner_.run(Schedule{planes_});
  }

  Runner runner_;
  Planes planes_;
  Workspace workspace_;
};

template <class Function>
void with_runner(DLDevice device, Stream stream, const Function& function) {
  if (device.device_type == kDLCPU) return function(Cpu());
  require<Unsupported>(device.device_type == kDLCUDA, "device is ", device,
                       ", but must be the CPU or a CUDA device");
  function(Gpu(device.device_id, stream));
}

}  // namespace

Mask prepare(const Description& description, const Tensor& storage, Workspace workspace, Stream stream) {
  const Requirements needs = check(description, {storage.device, stream});
  const Mask mask = {storage, needs.query_length, needs.key_length};
  check_storage(mask);
  require(storage.shape[0] == needs.batch && storage.shape[1] == needs.heads, "storage has shape ",
          shape(storage), ", but the mask has batch ", needs.batch, " and ", needs.heads, " heads");
  require(workspace.bytes >= needs.workspace_bytes && runtime::is_aligned(workspace.data, 16),
          "workspace has ", workspace.bytes, " bytes at ", workspace.data, ", but needs ",
          needs.workspace_bytes, ", aligned to 16");

  with_runner(storage.device, stream, [&](const auto& runner) {
    std::visit(Preparation(runner, planes_of(mask), workspace), description);
  });
  return mask;
}

void expand(const Mask& mask, const Tensor& visible, Stream stream) {
  check_storage(mask);
  const Tensor& storage = mask.storage;
  const auto [batch, heads] = distinct_masks(mask);
  const BlockFlags flags = checked_blocks(mask, batch, heads);
  const std::array pairs = {batch, heads, mask.query_length, mask.key_length};
  require(visible.dtype == runtime::kBool && shape(visible) == runtime::Shape{pairs} &&
              visible.device == storage.device && runtime::is_contiguous(visible),
          "visible is ", visible.dtype, " ", shape(visible), " on ", visible.device,
          ", but must be contiguous bool ", runtime::Shape{pairs}, " on ", storage.device);

  const Expand step = {planes_of(mask), flags, static_cast<int>(batch), static_cast<int>(heads),
                       runtime::data<bool>(visible)};
  with_runner(storage.device, stream, [&](const auto& runner) { runner.run(step); });
}

void count_tiles(const Mask& mask, const Tensor& counts, const std::optional<Tensor>& reach, Stream stream) {
  check_storage(mask);
  const DLDevice device = mask.storage.device;
  const auto checked = [&](const char* name, const Tensor& output, std::initializer_list<int64_t> sizes) {
    require(output.dtype == runtime::kInt64 && runtime::has_shape(output, sizes) && output.device == device &&
                runtime::is_contiguous(output),
            name, " is ", output.dtype, " ", shape(output), " on ", output.device,
            ", but must be contiguous int64 ", runtime::Shape{sizes}, " on ", device);
    return runtime::data<int64_t>(output);
  };
  const auto [batch, heads] = distinct_masks(mask);
  CountTiles step = {checked_params(mask, batch, heads), static_cast<int>(batch), static_cast<int>(heads)};
  step.counts = checked("counts", counts, {step.blocks()});
  if (reach) step.reach = checked("reach", *reach, {step.query_tiles(), 4});
  with_runner(device, stream, [&](const auto& runner) { runner.run(step); });
}

}  // namespace tilesieve::masks
