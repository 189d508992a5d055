// Shares a call's rows among threads, and adds up the parameters' gradients.
#include "norm/cpu.h"

#include <algorithm>
#include <array>
#include <memory>

#include "norm/cpu/kernels.h"
#include "runtime/parallel.h"

namespace tilesieve::norm::cpu {
namespace {

constexpr int kChunkElements = 1 << 18;  // take about as long as starting a thread

// Runs of rows, each for one thread. They depend on the sizes alone, and so does the order of every sum.
struct Chunks {
  int rows;
  int chunk_rows;

  int count() const { return static_cast<int>(ceil_div<int64_t>(rows, chunk_rows)); }

  RowRange operator[](int64_t index) const {
    const auto begin = static_cast<int>(index * chunk_rows);
    return {begin, begin + std::min(chunk_rows, rows - begin)};
  }
};

// Each chunk that sums d_weight leaves a row of terms, so there are few of those.
Chunks chunks_of(int rows, int width, bool sums_columns) {
  constexpr int kFewestRows = 16;
  const int worth_a_thread = ceil_div(kChunkElements, width);
  if (!sums_columns) return {rows, worth_a_thread};
  const int most_chunks = std::max(kChunkElements / width, 64);
  return {rows, std::max({worth_a_thread, kFewestRows, ceil_div(rows, most_chunks)})};
}

template <class Real>
class Call {
 public:
  Call(const Problem& problem, Workspace workspace, const Kernels& kernels)
      : problem_(problem),
        kernels_(kernels),
        params_(problem.params),
        chunks_(chunks_of(params_.rows, params_.width, problem.op.learns)),
        terms_(problem.d_weight != nullptr ? static_cast<Real*>(workspace.data) : nullptr) {
    if (problem.op.pass == Pass::kRmsForward || problem.op.pass == Pass::kRmsBackward) {
      params_.weight = in_reals(params_.weight, params_.width, weight_);
    } else {
      params_.weight = in_reals(params_.weight, int64_t{params_.routing.experts} * kPolyWeights, weight_);
      params_.bias = in_reals(params_.bias, params_.routing.experts, bias_);
    }
  }

  void run() const {
    runtime::parallel_for(chunks_.count(), [this](int64_t chunk, int /*worker*/) { sweep(chunk); });
    if (problem_.d_weight == nullptr) return;
    if (problem_.op.learns) {
      sum_columns();
    } else {
      sum_poly_terms();
    }
  }

 private:
  using Copy = std::unique_ptr<Real[]>;

  // Absent parameters are ones.
  const void* in_reals(const void* parameters, int64_t count, Copy& copy) const {
    if (parameters != nullptr && !is_narrow(problem_.op.parameter)) return parameters;
    copy = std::make_unique_for_overwrite<Real[]>(count);
    if (parameters == nullptr) {
      std::fill_n(copy.get(), count, 1);
    } else if constexpr (std::is_same_v<Real, float>) {
      kernels_.widen(problem_.op.parameter, parameters, count, copy.get());
    }
    return copy.get();
  }

  void sweep(int64_t chunk) const {
    Params params = params_;
    params.terms = terms_;
    if (problem_.op.learns) {
      Real* column_sums = terms_ + chunk * params.width;
      std::fill_n(column_sums, params.width, 0);
      params.terms = column_sums;
    }
    kernels_.sweep(problem_.op, params, chunks_[chunk]);
  }

  void sum_columns() const {
    constexpr int kColumns = 1024;
    for (int first = 0; first < params_.width; first += kColumns) {
      const int columns = std::min(params_.width - first, kColumns);
      std::array<double, kColumns> sums;
      std::fill_n(sums.begin(), columns, 0);
      for (int64_t chunk = 0; chunk < chunks_.count(); ++chunk) {
        const Real* terms = terms_ + chunk * params_.width + first;
        for (int column = 0; column < columns; ++column) sums[column] += terms[column];
      }
      std::array<Real, kColumns> reals;
      std::copy_n(sums.begin(), columns, reals.begin());
      store(reals.data(), columns, problem_.d_weight, first);
    }
  }

  void sum_poly_terms() const {
    const Routing& routing = params_.routing;
    for (int expert = 0; expert < routing.experts; ++expert) {
      const RowRange rows = routing.kind == Routing::Kind::kSorted ? routing.rows_of(expert, params_.rows)
                                                                   : RowRange{0, params_.rows};
      std::array<double, kPolyTerms> sums = {};
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int i = 0; i < kPolyTerms; ++i) sums[i] += terms_[row * kPolyTerms + i];
      }
      std::array<Real, kPolyTerms> reals;
      std::ranges::copy(sums, reals.begin());
      store(reals.data(), kPolyWeights, problem_.d_weight, int64_t{expert} * kPolyWeights);
      store(&reals.back(), 1, problem_.d_bias, expert);
    }
  }

  // In the parameters' dtype, from element `first` on.
  void store(const Real* values, int count, void* gradient, int64_t first) const {
    if (!is_narrow(problem_.op.parameter)) {
      std::copy_n(values, count, static_cast<Real*>(gradient) + first);
    } else if constexpr (std::is_same_v<Real, float>) {
      kernels_.narrow(problem_.op.parameter, values, count, static_cast<uint16_t*>(gradient) + first);
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  Params params_;  // with parameters in Reals
  Chunks chunks_;
  Real* terms_;
  Copy weight_;
  Copy bias_;
};

}  // namespace

std::size_t workspace_bytes(Pass pass, const Extent& extent) {
  const auto [device, element, rows, width] = extent;
  const int64_t terms = pass == Pass::kPolyBackward ? int64_t{rows} * kPolyTerms
                                                    : int64_t{chunks_of(rows, width, true).count()} * width;
  return terms * (element == ElementType::kFloat64 ? sizeof(double) : sizeof(float));
}

void run(const Problem& problem, Workspace workspace, const Kernels& kernels) {
  if (problem.op.element == ElementType::kFloat64) {
    Call<double>(problem, workspace, kernels).run();
  } else {
    Call<float>(problem, workspace, kernels).run();
  }
}

void run(const Problem& problem, Workspace workspace) {
  run(problem, workspace, supported_kernels().front());
}

}  // namespace tilesieve::norm::cpu
