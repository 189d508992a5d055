// The gated activations. Where they round to bfloat16 is part of the format.
#pragma once

#include "moe/octet.cuh"

namespace tilesieve::moe {

// x / (1 + exp(-x)). The quarters keep the reciprocal of the largest denominators from being flushed to zero.
TS_DEVICE float silu(float x) {
  return 0.25F * x * fast_reciprocal(fmaf(fast_exp2(-kLog2E * x), 0.25F, 0.25F));
}

TS_DEVICE float situ(float gate, float up, const Activation& activation) {
  const auto [_, beta, linear_beta] = activation;
  const float bounded_gate = 0.5F * beta * tanhf(gate * (1 / beta)) * (1 + tanhf(0.5F * gate));
  return bounded_gate * (linear_beta > 0 ? linear_beta * tanhf(up * (1 / linear_beta)) : up);
}

TS_DEVICE Octet situ(const Octet& gate, const Octet& up, const Activation& activation) {
  Octet result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    result.pairs[i] = __floats2bfloat162_rn(situ(gate.pair(i).x, up.pair(i).x, activation),
                                            situ(gate.pair(i).y, up.pair(i).y, activation));
  }
  return result;
}

// Replaces the gates. One branch serves all the octets, so that their instructions can overlap.
template <int kOctets>
TS_DEVICE void activate(Octet (&gates)[kOctets], const Octet (&ups)[kOctets], const Activation& activation) {
  if (!activation.situ) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) gates[i] = gates[i].map(silu) * ups[i];
  } else {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) gates[i] = situ(gates[i], ups[i], activation);
  }
}

TS_DEVICE BFloat16 activated(BFloat16 gate, BFloat16 up, const Activation& activation) {
  return activation.situ ? BFloat16{situ(gate, up, activation)} : __hmul_rn(BFloat16{silu(gate)}, up);
}

TS_DEVICE Octet activated(const Octet& gate, const Octet& up, const Activation& activation) {
  Octet values[] = {gate};
  activate(values, {up}, activation);
  return values[0];
}

}  // namespace tilesieve::moe
