#include "runtime/tensor_map.h"

#include <array>
#include <bit>
#include <string>

#include "runtime/check.h"
#include "runtime/driver.h"
#include "runtime/rehearsal.h"

namespace tilesieve::runtime {
namespace {

constexpr std::size_t kMaxAxes = 5;

// In the order of ElementType.
constexpr std::array kDriverTypes{CU_TENSOR_MAP_DATA_TYPE_FLOAT16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                  CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_FLOAT64};

std::string describe(ElementType element, const void* base, std::initializer_list<TensorMapAxis> axes) {
  std::string text = concat(element, " at ", base, " with (extent, stride in bytes, box)");
  for (const auto& [extent, stride_bytes, box] : axes) {
    text += concat(" (", extent, ", ", stride_bytes, ", ", box, ")");
  }
  return text;
}

}  // namespace

TensorMap make_tensor_map(ElementType element, const void* base, std::initializer_list<TensorMapAxis> axes) {
  require(axes.size() <= kMaxAxes, "a tensor map has ", axes.size(), " axes, but at most 5 are allowed");
  if (rehearsal() != nullptr) return {};
  std::array<cuuint64_t, kMaxAxes> extents{};
  std::array<cuuint64_t, kMaxAxes> strides{};
  std::array<cuuint32_t, kMaxAxes> box{};
  cuuint32_t rank = 0;
  for (const TensorMapAxis& axis : axes) {
    extents[rank] = axis.extent;
    strides[rank] = axis.stride_bytes;
    box[rank] = axis.box;
    ++rank;
  }
  constexpr std::array<cuuint32_t, kMaxAxes> kEveryElement{1, 1, 1, 1, 1};

  CUtensorMap map;
  const CUresult result = driver().cuTensorMapEncodeTiled(
      &map, kDriverTypes[static_cast<std::size_t>(element)], rank, const_cast<void*>(base), extents.data(),
      &strides[1], box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) driver_failed(result, "make a tensor map of " + describe(element, base, axes));
  return std::bit_cast<TensorMap>(map);
}

}  // namespace tilesieve::runtime
