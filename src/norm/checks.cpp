#include "norm/checks.h"

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::norm {
namespace {

using runtime::element_count;
using runtime::require;
using runtime::shape;
using runtime::size;
using runtime::stride;
using std::optional;

constexpr int64_t kMostRows = kIntMax - (1 << 24);  // kernels count a little past the last
constexpr int64_t kMostColumns = 1 << 24;

// Holds a call's other tensors to x, and fills in the Problem.
class Checker {
 public:
  Checker(Pass pass, const Tensor& x, double eps) : x_(x) {
    const auto [device, element, rows, width] = checked_extent(x);
    require(eps >= 0 && std::isfinite(eps), "eps is ", eps, ", but must be finite and not negative");
    problem = {.device = device,
               .op = {pass, element, element},
               .params = {.rows = rows, .width = width, .eps = eps, .inverse_width = 1.0 / width}};
    like_x("x", x, &Params::x);
  }

  void like_x(const char* name, const Tensor& tensor, RowTensor Params::* role) {
    require(shape(tensor) == shape(x_), name, " has shape ", shape(tensor), ", but must have x's, ",
            shape(x_));
    (problem.params.*role).data = static_cast<char*>(data_of(name, tensor, x_.dtype));
    const int last = tensor.ndim - 1;
    const bool empty = problem.params.rows == 0;
    require<Unsupported>(empty || size(tensor, last) == 1 || stride(tensor, last) == 1, name, " has stride ",
                         stride(tensor, last), " on its last axis, but must have 1");
    if (role == &Params::result || role == &Params::partner_result) {
      for (int axis = 0; axis < last; ++axis) {
        require(empty || size(tensor, axis) == 1 || stride(tensor, axis) != 0, name,
                " is written, so it must not be broadcast, as it is on axis ", axis);
      }
    }
    row_tensors_.at(row_tensor_count_++) = {&tensor, role};
  }

  // Decides the parameters' dtype.
  const void* weight(const Tensor& tensor, std::initializer_list<int64_t> sizes) {
    const bool narrow = x_.dtype.bits == 16;
    const bool widened = narrow && runtime::element_type(tensor) == ElementType::kFloat32;
    require(widened || tensor.dtype == x_.dtype, "weight has dtype ", tensor.dtype, ", but must have x's, ",
            x_.dtype, narrow ? ", or float32" : "");
    require(runtime::has_shape(tensor, sizes), "weight has shape ", shape(tensor), ", but must be ",
            runtime::Shape{sizes});
    if (widened) problem.op.parameter = ElementType::kFloat32;
    return array("weight", tensor, tensor.dtype, element_count(tensor));
  }

  void* gradient(const char* name, const Tensor& tensor, const Tensor& of) const {
    require(shape(tensor) == shape(of), name, " has shape ", shape(tensor), ", but must be ", shape(of));
    return array(name, tensor, of.dtype, element_count(of));
  }

  void* array(const char* name, const Tensor& tensor, DLDataType type, int64_t count) const {
    require(element_count(tensor) == count, name, " has shape ", shape(tensor), ", but must have ", count,
            count == 1 ? " element" : " elements");
    require(runtime::is_contiguous(tensor), name, " must be contiguous");
    return data_of(name, tensor, type);
  }

  Integers integers(const char* name, const Tensor& tensor, int64_t count) const {
    require(tensor.dtype == runtime::kInt32 || tensor.dtype == runtime::kInt64, name, " has dtype ",
            tensor.dtype, ", but must be int32 or int64");
    return {array(name, tensor, tensor.dtype, count), static_cast<int>(count), tensor.dtype.bits == 64};
  }

  Integers list(const char* name, const Tensor& tensor) const {
    require(tensor.ndim == 1 && size(tensor, 0) <= kIntMax, name, " has shape ", shape(tensor),
            ", but must have one axis, shorter than 2^31");
    return integers(name, tensor, size(tensor, 0));
  }

  Problem finish() {
    if (problem.params.rows > 0) merge_leading_axes();
    return problem;
  }

  Problem problem;

 private:
  struct Role {
    const Tensor* tensor;
    RowTensor Params::* member;
  };

  void* data_of(const char* name, const Tensor& tensor, DLDataType type) const {
    void* data = runtime::data(tensor);
    require(tensor.device == x_.device, name, " is on ", tensor.device, ", but must be on x's device, ",
            x_.device);
    require(tensor.dtype == type, name, " has dtype ", tensor.dtype, ", but must be ", type);
    require(runtime::is_aligned(data, type.bits / 8), name, " starts at ", data,
            ", which must be a multiple of its element's size");
    return data;
  }

  // From the inside out. An axis joins the outer one so far if every tensor steps through both evenly.
  void merge_leading_axes() {
    Params& params = problem.params;
    const std::span roles(row_tensors_.data(), row_tensor_count_);
    int64_t outer_size = 1;
    for (int axis = x_.ndim - 2; axis >= 0; --axis) {
      if (size(x_, axis) == 1) continue;
      const auto step = [&](Role role) { return stride(*role.tensor, axis) * (x_.dtype.bits / 8); };
      const auto follows = [&](Role role) {
        return step(role) == (params.*role.member).outer_stride * outer_size;
      };
      if (outer_size > 1 && !std::ranges::all_of(roles, follows)) {
        const int inner = params.axes.count++;
        require<Unsupported>(inner < kMostInnerAxes, "tensors of shape ", shape(x_), " have more than ",
                             kMostInnerAxes + 1,
                             " leading axes with unrelated strides; make them contiguous");
        params.axes.sizes[inner] = static_cast<int>(std::exchange(outer_size, 1));
        for (const Role role : roles)
          (params.*role.member).inner_strides[inner] = (params.*role.member).outer_stride;
      }
      if (outer_size == 1) {
        for (const Role role : roles) (params.*role.member).outer_stride = step(role);
      }
      outer_size *= size(x_, axis);
    }
  }

  const Tensor& x_;
  std::array<Role, 5> row_tensors_;
  std::size_t row_tensor_count_ = 0;
};

Checker rms_checker(Pass pass, const RmsNorm& norm) {
  Checker checker(pass, norm.x, norm.eps);
  Params& params = checker.problem.params;
  if (norm.weight) params.weight = checker.weight(*norm.weight, {params.width});
  return checker;
}

Routing checked_routing(const Checker& checker, const ExpertRows& rows, int experts) {
  require(rows.offsets.has_value() != rows.ids.has_value(), "exactly one of offsets and ids must be given");
  Routing routing = {.write_zeros = rows.write_zeros, .experts = experts};
  if (rows.offsets) {
    require(!rows.expert_map, "expert_map translates ids, so it cannot go with offsets");
    routing.kind = Routing::Kind::kSorted;
    routing.offsets = checker.list("offsets", *rows.offsets);
    require(rows.first_expert >= 0 && rows.first_expert <= experts - routing.offsets.count, "offsets has ",
            routing.offsets.count, " groups from expert ", rows.first_expert, " on, but weight has ", experts,
            " experts, numbered from 0");
    routing.first_expert = static_cast<int>(rows.first_expert);
  } else {
    require(rows.first_expert == 0, "first_expert is ", rows.first_expert,
            ", but goes with offsets only; ids take an expert_map");
    routing.kind = Routing::Kind::kUnsorted;
    routing.ids = checker.integers("ids", *rows.ids, checker.problem.params.rows);
    routing.mapped = rows.expert_map.has_value();
    if (routing.mapped) routing.expert_map = checker.list("expert_map", *rows.expert_map);
  }
  return routing;
}

Checker poly_checker(Pass pass, const PolyNorm& norm) {
  Checker checker(pass, norm.x, norm.eps);
  auto& [device, op, params, d_weight, d_bias] = checker.problem;
  op.partnered = norm.mul.has_value();
  if (norm.mul) checker.like_x("mul", *norm.mul, &Params::partner);

  if (norm.experts) {
    require(norm.weight.ndim == 2 && size(norm.weight, 0) <= kIntMax, "weight has shape ", shape(norm.weight),
            ", but must be [experts, 3]");
    const auto experts = static_cast<int>(size(norm.weight, 0));
    params.weight = checker.weight(norm.weight, {experts, kPolyWeights});
    params.routing = checked_routing(checker, *norm.experts, experts);
  } else {
    params.weight = checker.weight(norm.weight, {kPolyWeights});
  }
  params.bias = checker.array("bias", norm.bias, norm.weight.dtype, params.routing.experts);

  const bool wide = op.element == ElementType::kFloat64;
  if (norm.scores) {
    const DLDataType type = runtime::data_type(wide ? op.element : ElementType::kFloat32);
    params.scores = checker.array("scores", *norm.scores, type, params.rows);
  }
  op.clamped = norm.clamp.has_value();
  if (norm.clamp) {
    require(*norm.clamp > 0, "clamp is ", *norm.clamp, ", but must be positive");
    const bool beyond_floats = !wide && *norm.clamp > std::numeric_limits<float>::max();
    params.clamp = beyond_floats ? std::numeric_limits<double>::infinity() : *norm.clamp;
  }
  return checker;
}

// Calls visit(index, value) for each.
template <class Visit>
void for_each_value(const Tensor& tensor, Integers integers, Stream stream, Visit visit) {
  const runtime::HostTensor host(tensor, stream);
  integers.data = runtime::data(host.tensor());
  for (int index = 0; index < integers.count; ++index) visit(index, integers[index]);
}

}  // namespace

Extent checked_extent(const Tensor& x) {
  const bool on_cpu = x.device.device_type == kDLCPU;
  require<Unsupported>(on_cpu || x.device.device_type == kDLCUDA, "x is on ", x.device,
                       ", but the norms run on the CPU and on CUDA devices");
  const optional<ElementType> element = runtime::element_type(x);
  require(element.has_value(), "x has dtype ", x.dtype,
          ", but must be float16, bfloat16, float32 or float64");
  require<Unsupported>(on_cpu || element != ElementType::kFloat64,
                       "x has dtype float64, but on a GPU must be float16, bfloat16 or float32");
  const int64_t width = x.ndim > 0 ? size(x, x.ndim - 1) : 0;
  require(width > 0 && width <= kMostColumns, "x has shape ", shape(x), ", but its last axis must have 1 to ",
          kMostColumns, " elements");
  const int64_t rows = element_count(x) / width;
  require<Unsupported>(rows <= kMostRows, "x has ", rows, " rows, but one call takes at most ", kMostRows);
  return {x.device, *element, static_cast<int>(rows), static_cast<int>(width)};
}

Problem checked(const RmsNorm& norm, const optional<Residual>& residual, const Tensor& out) {
  Checker checker = rms_checker(Pass::kRmsForward, norm);
  checker.problem.op.partnered = residual.has_value();
  if (residual) {
    checker.like_x("residual", residual->addend, &Params::partner);
    checker.like_x("sum", residual->sum, &Params::partner_result);
  }
  checker.like_x("out", out, &Params::result);
  return checker.finish();
}

Problem checked(const RmsNorm& norm, const RmsNormGradients& gradients) {
  const auto& [d_out, d_sum, d_x, d_weight] = gradients;
  Checker checker = rms_checker(Pass::kRmsBackward, norm);
  checker.like_x("d_out", d_out, &Params::d_out);
  checker.like_x("d_x", d_x, &Params::result);
  checker.problem.op.partnered = d_sum.has_value();
  if (d_sum) checker.like_x("d_sum", *d_sum, &Params::partner);
  checker.problem.op.learns = d_weight.has_value();
  if (d_weight) {
    require(norm.weight.has_value(), "d_weight is given, but there is no weight");
    checker.problem.d_weight = checker.gradient("d_weight", *d_weight, *norm.weight);
  }
  return checker.finish();
}

Problem checked(const PolyNorm& norm, const Tensor& out) {
  Checker checker = poly_checker(Pass::kPolyForward, norm);
  checker.like_x("out", out, &Params::result);
  return checker.finish();
}

Problem checked(const PolyNorm& norm, const PolyNormGradients& gradients) {
  const auto& [d_out, d_x, d_mul, d_weight, d_bias, d_scores] = gradients;
  Checker checker = poly_checker(Pass::kPolyBackward, norm);
  Problem& problem = checker.problem;
  require<Unsupported>(problem.params.routing.kind != Routing::Kind::kUnsorted,
                       "PolyNorm over ids is for serving and has no gradient; to train, sort the rows by "
                       "expert and pass offsets");
  checker.like_x("d_out", d_out, &Params::d_out);
  checker.like_x("d_x", d_x, &Params::result);
  require(d_mul.has_value() == norm.mul.has_value(), "d_mul must be given if mul is, and only then");
  if (d_mul) checker.like_x("d_mul", *d_mul, &Params::partner_result);
  require(d_weight.has_value() == d_bias.has_value(), "d_weight and d_bias must both be given, or neither");
  if (d_weight) {
    problem.d_weight = checker.gradient("d_weight", *d_weight, norm.weight);
    problem.d_bias = checker.gradient("d_bias", *d_bias, norm.bias);
  }
  if (d_scores) {
    require(norm.scores.has_value(), "d_scores is given, but there are no scores");
    problem.params.d_scores = checker.gradient("d_scores", *d_scores, *norm.scores);
  }
  return checker.finish();
}

void check_routing_values(const Problem& problem, const ExpertRows& experts, Stream stream) {
  const Routing& routing = problem.params.routing;
  if (experts.offsets) {
    int64_t previous = 0;
    for_each_value(*experts.offsets, routing.offsets, stream, [&](int index, int64_t end) {
      require(end >= previous && end <= problem.params.rows, "offsets[", index, "] is ", end,
              ", but must be from ", previous, ", where its group starts, to the number of rows, ",
              problem.params.rows);
      previous = end;
    });
    return;
  }
  const auto check_below = [&](const char* name, const Tensor& tensor, Integers integers, int limit) {
    for_each_value(tensor, integers, stream, [&](int index, int64_t id) {
      require(id < limit, "entry ", index, " of ", name, " is ", id, ", but must be below ", limit,
              ", or negative for no expert");
    });
  };
  check_below("ids", *experts.ids, routing.ids, routing.mapped ? routing.expert_map.count : routing.experts);
  if (routing.mapped) check_below("expert_map", *experts.expert_map, routing.expert_map, routing.experts);
}

}  // namespace tilesieve::norm
