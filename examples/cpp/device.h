// The little that Tilesieve asks of a framework: memory, DLPack views of it, and a stream.
#pragma once

#include <tilesieve/core.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

using Shape = std::vector<std::int64_t>;

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) : bits((std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16) {}
  double value() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

  std::uint16_t bits = 0;
};

constexpr DLDataType dtype_of(BFloat16 /*element*/) { return {kDLBfloat, 16, 1}; }
constexpr DLDataType dtype_of(float /*element*/) { return {kDLFloat, 32, 1}; }
constexpr DLDataType dtype_of(std::int32_t /*element*/) { return {kDLInt, 32, 1}; }
constexpr DLDataType dtype_of(std::uint8_t /*element*/) { return {kDLUInt, 8, 1}; }

inline std::size_t element_count(const tilesieve::Tensor& tensor) {
  std::size_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  return count;
}

// A Tensor borrows both its data and its shape. These live as long as the device.
class Device {
 public:
  virtual ~Device() = default;

  virtual tilesieve::Stream stream() const = 0;

  template <class T>
  tilesieve::Tensor empty(Shape shape) {
    Shape& kept = shapes_.emplace_back(std::move(shape));
    tilesieve::Tensor tensor = {.device = where(),
                                .ndim = static_cast<int>(kept.size()),
                                .dtype = dtype_of(T()),
                                .shape = kept.data()};  // no strides: row-major
    tensor.data = workspace(element_count(tensor) * sizeof(T)).data;
    return tensor;
  }

  template <class T>
  tilesieve::Tensor upload(const std::vector<T>& values, Shape shape) {
    const tilesieve::Tensor tensor = empty<T>(std::move(shape));
    copy(tensor.data, values.data(), values.size() * sizeof(T));
    return tensor;
  }

  template <class T>
  std::vector<T> download(const tilesieve::Tensor& tensor) {
    std::vector<T> values(element_count(tensor));
    copy(values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

  tilesieve::Workspace workspace(std::size_t bytes) {
    return {.data = memory_.emplace_back(allocate(bytes)).get(), .bytes = bytes};
  }

 private:
  virtual DLDevice where() const = 0;
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;

  std::list<Shape> shapes_;
  std::vector<std::shared_ptr<void>> memory_;
};

class Cpu : public Device {
 public:
  tilesieve::Stream stream() const override { return nullptr; }

 private:
  DLDevice where() const override { return {kDLCPU, 0}; }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return {operator new(bytes), [](void* data) { operator delete(data); }};  // aligned to 16 bytes
  }
  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
};

#ifdef WITH_CUDA

class Gpu : public Device {
 public:
  Gpu() { check(cudaStreamCreate(&stream_)); }
  ~Gpu() override { cudaStreamDestroy(stream_); }

  tilesieve::Stream stream() const override { return stream_; }

 private:
  static void check(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
  }

  DLDevice where() const override { return {kDLCUDA, 0}; }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes));
    return {data, cudaFree};
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  cudaStream_t stream_ = nullptr;
};

#else

struct Gpu : Cpu {
  Gpu() { throw std::runtime_error("this example was built without a CUDA toolkit"); }
};

#endif
