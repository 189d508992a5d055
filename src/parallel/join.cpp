// Checks and runs `add` and `merge`.
#include "parallel/join.h"

#include "parallel/variants.h"
#include "runtime/check.h"
#include "runtime/halves.h"
#include "runtime/parallel.h"
#include "tilesieve/parallel.h"

namespace tilesieve::parallel {
namespace {

using runtime::data;
using runtime::is_contiguous;
using runtime::require;
using runtime::shape;
using runtime::size;
using runtime::stride;

ElementType checked_element(const char* name, const Tensor& tensor) {
  const std::optional<ElementType> element = runtime::element_type(tensor);
  require(element && tensor.ndim == 4, name, " is ", tensor.dtype, " ", shape(tensor),
          ", but must be floating-point [batch, tokens, heads, size]");
  require(size(tensor, 1) <= kMaxTokens &&
              size(tensor, 2) * size(tensor, 3) <= kMaxTokens / kTokensPerSlice &&
              size(tensor, 0) * size(tensor, 1) <= kIntMax,
          name, " has shape ", shape(tensor), ", which is too large");
  return *element;
}

class Join {
 public:
  Join(const Tensor& total, const Part& part)
      : device_(total.device),
        variant_{checked_element("the total", total), checked_element("the part", part.values)} {
    const Tensor& values = part.values;
    const auto [batch, tokens, heads, channels] =
        std::array{size(total, 0), size(total, 1), size(total, 2), size(total, 3)};
    require(is_contiguous(total), "the total must be contiguous");
    require(variant_.total == variant_.part ||
                (variant_.total == ElementType::kFloat32 && values.dtype.bits == 16),
            "the total is ", total.dtype, ", which cannot take a part in ", values.dtype);
    require(values.device == device_ &&
                runtime::has_shape(values, {batch, part.blocks ? size(values, 1) : tokens, heads, channels}),
            "the part is ", shape(values), " on ", values.device, ", but the total ", shape(total), " on ",
            device_);
    require(runtime::element_count(values) == 0 ||
                ((channels == 1 || stride(values, 3) == 1) && (heads == 1 || stride(values, 2) == channels)),
            "the part must be contiguous within a token");
    params_ = {.total = data(total),
               .part = data(values),
               .part_batch_stride = stride(values, 0),
               .part_token_stride = stride(values, 1),
               .batch = static_cast<int>(batch),
               .tokens = static_cast<int>(tokens),
               .part_tokens = static_cast<int>(size(values, 1)),
               .heads = static_cast<int>(heads),
               .size = static_cast<int>(channels)};
    if (part.blocks) take_blocks(*part.blocks);
    const bool aligned =
        runtime::is_aligned(params_.total, 16) && runtime::is_aligned(params_.part, 16) &&
        (channels | params_.part_batch_stride | params_.part_token_stride) % kWidestPiece == 0;
    variant_.width = aligned ? kWidestPiece : 1;
  }

  void take_lses(const Tensor& lse, const Tensor& part_lse) {
    params_.lse = checked_lse("lse", lse, params_.tokens);
    params_.part_lse = checked_lse("the part's lse", part_lse, params_.part_tokens);
  }

  void run(Stream stream) const {
    const auto slices = static_cast<unsigned>(params_.batch * params_.slices_per_entry());
    if (params_.part_tokens == 0) return;
    if (device_.device_type == kDLCPU) {
      run_on_cpu(slices);
      return;
    }
    require<Unsupported>(device_.device_type == kDLCUDA && variant_.total != ElementType::kFloat64,
                         "no back end joins ", variant_.total, " on ", device_);
    runtime::kernel_for(variant_, runtime::device(device_.device_id))
        .launch({.grid = {slices}, .threads = kJoinThreads}, stream, params_);
  }

 private:
  void take_blocks(const Tensor& blocks) {
    const int rows = ceil_div(params_.tokens, kMaskBlock);
    require(blocks.dtype == runtime::kInt32 && blocks.ndim == 2 && size(blocks, 0) == rows &&
                size(blocks, 1) > 0 && is_contiguous(blocks) && blocks.device == device_,
            "blocks is ", blocks.dtype, " ", shape(blocks), " on ", blocks.device,
            ", but must be contiguous int32 [", rows, ", at least 1] on ", device_);
    params_.blocks = data<const int>(blocks);
    params_.blocks_per_block = static_cast<int>(size(blocks, 1));
  }

  void* checked_lse(const char* name, const Tensor& lse, int tokens) const {
    const DLDataType wide = runtime::data_type(std::max(variant_.total, ElementType::kFloat32));
    require(lse.dtype == wide && runtime::has_shape(lse, {params_.batch, params_.heads, tokens}) &&
                is_contiguous(lse) && lse.device == device_,
            name, " is ", lse.dtype, " ", shape(lse), " on ", lse.device, ", but must be contiguous ", wide,
            " [", params_.batch, ", ", params_.heads, ", ", tokens, "] on ", device_);
    return data(lse);
  }

  void run_on_cpu(unsigned slices) const {
    switch (variant_.part) {
      case ElementType::kFloat16:
        join_slices<runtime::Float16, float>(slices);
        break;
      case ElementType::kBFloat16:
        join_slices<runtime::BFloat16, float>(slices);
        break;
      case ElementType::kFloat32:
        join_slices<float, float>(slices);
        break;
      case ElementType::kFloat64:
        join_slices<double, double>(slices);
        break;
    }
  }

  template <class Element, class Wide>
  void join_slices(unsigned slices) const {
    runtime::parallel_for(slices, [&](int64_t index, int /*worker*/) {
      const auto join = [&]<class Total, int kWidth> {
        const Slice<Total, Element, Wide, kWidth> slice(params_, static_cast<uint32_t>(index));
        slice.join_values(0, 1);
        if (params_.lse != nullptr) slice.join_lses(0, 1);
      };
      const auto join_into = [&]<class Total> {
        if (variant_.width == 1) return join.template operator()<Total, 1>();
        join.template operator()<Total, kWidestPiece>();
      };
      if (variant_.total == variant_.part) return join_into.template operator()<Element>();
      join_into.template operator()<Wide>();
    });
  }

  DLDevice device_;
  JoinVariant variant_;
  JoinParams params_;
};

}  // namespace

void add(const Tensor& total, const Part& part, Stream stream) { Join(total, part).run(stream); }

void merge(const Tensor& out, const Tensor& lse, const Part& part, const Tensor& part_lse, Stream stream) {
  Join join(out, part);
  join.take_lses(lse, part_lse);
  join.run(stream);
}

}  // namespace tilesieve::parallel
