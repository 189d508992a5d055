// The CPU back end. Its results do not depend on the number of threads.
#pragma once

#include "attention/problem.h"
#include "attention/variants.h"
#include "masks/interval_plane.h"

namespace tilesieve::attention::cpu {

inline constexpr TileShape kSequenceTile = {planned_query_tile(0), kIntervalKeyTile};
// Small windows waste less in small boxes, and large ones were measured to gain nothing from larger boxes.
inline constexpr TileShape kGridTile = {64, 32};

std::size_t forward_workspace(const Problem& problem);
void forward(const Problem& problem, const Results& results, Workspace workspace);

std::size_t backward_workspace(const Problem& problem);
void backward(const Problem& problem, const Results& results, const Gradients& gradients,
              Workspace workspace);

void multiply(const WindowProduct& product);

}  // namespace tilesieve::attention::cpu
