#include "attention/decode/gpu.h"

#include <algorithm>

#include "attention/decode/plan.h"
#include "attention/gpu_arguments.h"
#include "runtime/carver.h"
#include "runtime/check.h"

namespace tilesieve::attention::decode {
namespace {

using runtime::require;

// Beyond the first, the training kernels fill enough of their tiles. Below the second, they are done in the
// time that a second launch takes.
constexpr int kMostSuitableQueries = 16;
constexpr int kFewestSuitableKeys = 256;

constexpr int kMergingWarpsPerSm = 32;

class Launches {
 public:
  Launches(const Call& call, void* workspace)
      : call_(call), device_(runtime::device(call.problem.device.device_id)), carver_(workspace) {
    const Plan plan = checked_plan();
    shape_ = plan.shape;
    params_.work = plan.work;
    params_.crews = plan.crews;
    carve();
  }

  std::size_t workspace_bytes() const { return carver_.bytes(); }

  void run(const Results& results, Stream stream) {
    const Problem& problem = call_.problem;
    params_.q = strided(problem.q, problem.head_size);
    params_.k = strided(problem.k, problem.head_size);
    params_.v = strided(problem.v, problem.value_size);
    params_.out = strided(results.out, problem.value_size);
    params_.lse = row_values(results.lse);
    params_.maxima = results.maxima;
    params_.sinks = sinks(problem);
    params_.scores = score_scale(problem);
    params_.heads_per_kv_head = problem.heads / problem.kv_heads;

    const auto launch = [&](const auto& variant, const runtime::Launch& how) {
      runtime::kernel_for(variant, device_).launch(how, stream, params_);
    };
    if (call_.is_masked()) launch(SurveyVariant{}, surveying());
    launch(AttendVariant{shape_, problem.element, call_.is_masked(), score_form(problem),
                         problem.maxima_block != 0},
           attending());
    launch(MergeVariant{problem.element}, merging());
  }

 private:
  Plan checked_plan() const {
    const Problem& problem = call_.problem;
    require<Unsupported>(
        problem.element != ElementType::kFloat64,
        "the tensors are float64, but decoding on the GPU takes float16, bfloat16 or float32");
    const std::optional<Plan> plan = make_plan(call_, device_);
    require<Unsupported>(plan.has_value(), "a head size of ", problem.head_size, " and a value size of ",
                         problem.value_size, " in ", problem.element,
                         " are too wide for one block of this GPU, ", "which has ", device_.max_shared_bytes,
                         " bytes of shared memory");
    return *plan;
  }

  int key_tiles() const { return ceil_div(call_.cache.capacity, TileMask::kKeyTile); }

  void carve() {
    Crews& crews = params_.crews;
    if (call_.is_masked()) {
      crews.survivors.pitch = 1 + key_tiles();
      crews.survivors.lists = carver_.take<int>(std::int64_t{crews.bundles} * crews.survivors.pitch);
    }
    Parts& parts = params_.parts;
    parts.rows = std::min<int>(shape_.rows(), params_.work.packing.rows);
    parts.pitch = shape_.slices * shape_.slice_columns;
    parts.crews = carver_.take<Range>(crews.bundles);
    parts.lse = carver_.take<float>(parts.count(crews));
    parts.values = carver_.take<float>(parts.count(crews) * parts.pitch);
  }

  StridedRows strided(const Operand& operand, int size) const {
    const std::int64_t bytes = shape_.element_bytes;
    return {{static_cast<char*>(operand.data), operand.token_stride * bytes, operand.channel_stride * bytes,
             size},
            operand.batch_stride * bytes,
            operand.head_stride * bytes};
  }

  runtime::Launch surveying() const {
    const int threads = std::clamp(ceil_div(key_tiles(), 32) * 32, 32, kMostSurveyingThreads);
    return {.grid = {static_cast<unsigned>(params_.crews.bundles)},
            .threads = static_cast<unsigned>(threads),
            .overlap_previous = true};
  }

  // The shares are equal, so all blocks must start together and be spread evenly. Beside what is left of the
  // kernel before they need not, which was measured to cost up to a tenth.
  runtime::Launch attending() const {
    return {.grid = {static_cast<unsigned>(params_.crews.count * params_.crews.size)},
            .threads = static_cast<unsigned>(shape_.threads()),
            .shared_bytes = static_cast<unsigned>(shape_.shared_bytes())};
  }

  // The fewer the rows, the more parts each has, and the more warps there is room for.
  runtime::Launch merging() const {
    const int columns = ceil_div(call_.problem.value_size, kMergedColumns);
    const std::int64_t room = std::int64_t{device_.sm_count} * kMergingWarpsPerSm / (call_.rows() * columns);
    const auto warps = std::clamp<std::int64_t>(room, 1, kMostMergingWarps);
    return {.grid = {static_cast<unsigned>(call_.rows()), static_cast<unsigned>(columns)},
            .threads = static_cast<unsigned>(32 * warps),
            .overlap_previous = true};
  }

  const Call& call_;
  const runtime::Device& device_;
  runtime::Carver carver_;
  BlockShape shape_{};
  Params params_{};
};

}  // namespace

bool suits(const Problem& problem) {
  if (problem.query_length > kMostSuitableQueries || problem.key_length < kFewestSuitableKeys) return false;
  if (problem.mask_kind == MaskKind::kNeighborhood || problem.element == ElementType::kFloat64) return false;
  if (problem.fp8 || runtime::warp_level_forced()) return false;
  const Call call = Call::of(problem);
  return 0 < call.rows() && call.rows() <= kMaxTokens &&
         make_plan(call, runtime::device(problem.device.device_id)).has_value();
}

std::size_t gpu_workspace(const Call& call) { return Launches(call, nullptr).workspace_bytes(); }

void run_on_gpu(const Call& call, const Results& results, Workspace workspace, Stream stream) {
  Launches(call, workspace.data).run(results, stream);
}

}  // namespace tilesieve::attention::decode
