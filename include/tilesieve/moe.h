// A mixture-of-experts layer over paired-4:8 sparse NVFP4 weights, for inference.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tilesieve/core.h"

namespace [[gnu::visibility("default")]] tilesieve {

// One matrix for each expert, as checkpoints store it. Contiguous, one byte an element; columns % 32 == 0.
struct SparseWeights {
  Tensor values;  // [experts, rows, columns / 4]: of every four pairs of e2m1 codes, the two that survive
  Tensor mask;    // [experts, rows, columns / 16]: a nibble for every four pairs, with two bits set
  Tensor scales;  // [experts, rows, columns / 32]: e4m3, not negative and not NaN
};

// The order of packed weights decides which kernels multiply them.
enum class WeightOrder : std::uint8_t {
  kGeneral,    // serves any device, with activations quantised or not
  kNativeFp4,  // for Blackwell's sparse FP4 instructions, and so only with quantised activations
};

// For experts whose activations are quantised. kNativeFp4 once this kind of GPU has passed `tilesieve
// selftest`, or if TILESIEVE_NATIVE_FP4 forces it. Warns once if the test is all that is missing.
WeightOrder best_weight_order(DLDevice device);

// SparseWeights in one of the kernels' orders, on any device. Those may change with any release: do not store
// them.
struct PackedWeights {
  Tensor codes;  // all three are contiguous uint8, aligned to 16 bytes, with the shapes of packed_shapes
  Tensor positions;
  Tensor scales;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  WeightOrder order = WeightOrder::kGeneral;
};

struct PackedShapes {
  std::array<std::int64_t, 3> codes;  // the first axis is the experts'
  std::array<std::int64_t, 3> positions;
  std::array<std::int64_t, 3> scales;
};

// 2.75 bits a weight, after padding to 256 rows and 128 columns.
PackedShapes packed_shapes(std::int64_t experts, std::int64_t rows, std::int64_t columns);

void pack_weights(const SparseWeights& weights, const PackedWeights& packed, Stream stream);

// Gives back the bytes that were packed, except that codes under a zero scale have become zero.
void unpack_weights(const PackedWeights& packed, const SparseWeights& weights, Stream stream);

struct GatedActivation {
  enum class Kind : std::uint8_t { kSilu, kSitu };

  Kind kind = Kind::kSilu;
  float beta = 1;         // SiTU bounds the gate by this
  float linear_beta = 0;  // and the up projection by this, if it is positive
};

// Each is contiguous float32 [experts].
struct ActivationScales {
  Tensor input;  // the global scale under which tokens are quantised to NVFP4
  Tensor inner;  // the same for the input of the down projection
};

// The experts that this process owns. Each computes down(activation(gate(x), up(x))).
struct Experts {
  PackedWeights gate_up;  // [2 * inner, hidden]: 32 gate rows, then their 32 up rows, and so on
  PackedWeights down;     // [hidden, inner]

  // Contiguous float32 [experts], by which each product is multiplied: the reciprocal of the weights' global
  // scale, times that of the activations' if they are quantised.
  Tensor gate_alphas;
  Tensor up_alphas;
  Tensor down_alphas;

  std::optional<ActivationScales> quantized;  // absent: activations stay in bfloat16
  GatedActivation activation;

  std::int64_t first_expert = 0;   // the id of the first one here
  std::int64_t total_experts = 0;  // in the whole layer; 0 if all are here
};

// Any strides. An id that names no expert of this process, such as -1, adds nothing, whatever its weight.
struct RoutedTokens {
  Tensor x;        // [tokens, hidden], bfloat16
  Tensor ids;      // [tokens, top_k], int32 or int64
  Tensor weights;  // [tokens, top_k], float32 or bfloat16
};

// Grows with tokens * top_k, and depends on no tensor's contents.
std::size_t experts_workspace(const Experts& experts, const RoutedTokens& tokens);

// `out` is contiguous bfloat16 [tokens, hidden], aligned to 16 bytes. Never waits for the device.
void experts_forward(const Experts& experts, const RoutedTokens& tokens, const Tensor& out,
                     Workspace workspace, Stream stream);

}  // namespace tilesieve
