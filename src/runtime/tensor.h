// Questions about a DLPack tensor view.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <span>

#include "runtime/element_type.h"
#include "tilesieve/core.h"

namespace tilesieve::runtime {
std::ostream& print(std::ostream& out, DLDataType type);  // "bfloat16"
std::ostream& print(std::ostream& out, DLDevice device);  // "cuda:0"
}  // namespace tilesieve::runtime

// These stand beside DLPack's types, where argument-dependent lookup finds them. They are templates so that
// they yield to, rather than collide with, the operators that other users of DLPack put there.
template <std::same_as<DLDataType> T>
constexpr bool operator==(const T& a, const T& b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

template <std::same_as<DLDevice> T>
constexpr bool operator==(const T& a, const T& b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

template <class T>
  requires std::same_as<T, DLDataType> || std::same_as<T, DLDevice>
std::ostream& operator<<(std::ostream& out, const T& value) {
  return tilesieve::runtime::print(out, value);
}

namespace tilesieve {

std::ostream& operator<<(std::ostream& out, ElementType type);

namespace runtime {

inline constexpr DLDataType kBool{kDLBool, 8, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};

constexpr DLDataType data_type(ElementType type) {
  switch (type) {
    case ElementType::kFloat16:
      return {kDLFloat, 16, 1};
    case ElementType::kBFloat16:
      return {kDLBfloat, 16, 1};
    case ElementType::kFloat32:
      return {kDLFloat, 32, 1};
    case ElementType::kFloat64:
      return {kDLFloat, 64, 1};
  }
  __builtin_unreachable();
}

constexpr int element_bytes(ElementType type) { return data_type(type).bits / 8; }

// Absent unless the tensor holds one of the four floating-point types.
std::optional<ElementType> element_type(const Tensor& tensor);

// A borrowed list of sizes that prints as "[2, 128, 8]".
struct Shape {
  std::span<const std::int64_t> sizes;

  friend bool operator==(Shape a, Shape b) { return std::ranges::equal(a.sizes, b.sizes); }
};
std::ostream& operator<<(std::ostream& out, Shape shape);

inline Shape shape(const Tensor& tensor) { return {{tensor.shape, static_cast<std::size_t>(tensor.ndim)}}; }

inline bool has_shape(const Tensor& tensor, std::initializer_list<std::int64_t> sizes) {
  return shape(tensor) == Shape{sizes};
}

inline std::int64_t size(const Tensor& tensor, int axis) { return tensor.shape[axis]; }

// In elements.
std::int64_t stride(const Tensor& tensor, int axis);

std::int64_t element_count(const Tensor& tensor);

// Row-major with no gaps. The stride of an axis of size 1 does not matter, nor any in an empty tensor.
bool is_contiguous(const Tensor& tensor);

template <class T = void>
T* data(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + tensor.byte_offset);
}

inline bool is_aligned(const void* pointer, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace runtime
}  // namespace tilesieve
