// Hands a checked call to its device's back end.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention {

// Whether FP8 operands are first copied to bfloat16.
bool needs_widening(const Problem& problem);

struct ForwardCall {
  Problem problem;

  std::size_t workspace_bytes() const;
  void run(const Results& results, Workspace workspace, Stream stream) const;
};

struct BackwardCall {
  Problem problem;
  Results results;
  Gradients gradients;

  std::size_t workspace_bytes() const;
  void run(Workspace workspace, Stream stream) const;
};

void multiply(const WindowProduct& product, Stream stream);

}  // namespace tilesieve::attention
