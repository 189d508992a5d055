// Turns the public arguments into what the back ends take, or throws InvalidArgument.
#pragma once

#include <cstddef>
#include <string_view>

#include "moe/problem.h"
#include "runtime/tensor.h"
#include "tilesieve/moe.h"

namespace tilesieve::moe {

inline constexpr DLDataType kUint8{kDLUInt, 8, 1};
inline constexpr DLDataType kBFloat16 = runtime::data_type(ElementType::kBFloat16);
inline constexpr DLDataType kFloat32 = runtime::data_type(ElementType::kFloat32);

inline constexpr std::size_t kVectorAlignment = 16;
inline constexpr int kMaxWidth = 1 << 24;  // of a matrix, in rows or columns

inline bool on_cpu(DLDevice device) { return device.device_type == kDLCPU; }

// The tensor's device, which must be the CPU or a CUDA GPU.
DLDevice checked_device(std::string_view name, const Tensor& tensor);

// Contiguous and just as described. It is aligned to its element, and to `alignment` bytes.
void check_array(std::string_view name, const Tensor& tensor, DLDevice device, DLDataType type,
                 std::initializer_list<std::int64_t> sizes, std::size_t alignment = 1);

void check_matrix_size(std::string_view name, std::int64_t experts, std::int64_t rows, std::int64_t columns);

// The first axis of packed.codes, from 1 to kMaxExperts.
int checked_expert_count(std::string_view name, const PackedWeights& packed);
PackedMatrix checked_matrix(std::string_view name, const PackedWeights& packed, DLDevice device,
                            std::int64_t experts);

// That the device has kernels for weights in this order.
void check_order(WeightOrder order, DLDevice device);

// These three take any strides, and call their tensors `name`, topk_ids and topk_weights.
TokenMatrix checked_tokens(std::string_view name, const Tensor& x, DLDevice device, std::int64_t columns);
Routes checked_routes(const Tensor& ids, DLDevice device, std::int64_t first_expert, std::int64_t experts);
RouteWeights checked_route_weights(const Tensor& weights, DLDevice device, std::int64_t tokens,
                                   std::int64_t top_k);

Activation checked_activation(const GatedActivation& activation);

void check_a_row_for_each_token(const Tensor& ids, const Tensor& x);

// A layer with no tokens yet.
Layer checked_experts(const Experts& experts);
Layer checked_layer(const Experts& experts, const RoutedTokens& tokens);

// Reads the ids: each is -1 or names an expert of the whole layer.
void check_ids(const Routes& routes, int total_experts, const Tensor& ids, Stream stream);

}  // namespace tilesieve::moe
