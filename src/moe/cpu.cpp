#include "moe/cpu.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "moe/cpu/band.h"
#include "runtime/carver.h"
#include "runtime/parallel.h"

namespace tilesieve::moe::cpu {
namespace {

using runtime::Carver;
using runtime::parallel_for;

// Tokens as the right-hand side of a product, a row each.
struct Operand {
  TokenStep* data;
  int steps;

  Operand(Carver& carver, int64_t rows, const PackedMatrix& weights)
      : data(carver.take<TokenStep>(rows * weights.steps)), steps(weights.steps) {}

  TokenStep* operator[](int64_t row) const { return data + row * steps; }

  // Before the row is written. The weights there are zero, but the product would spread a stale NaN.
  void clear_padding(int64_t row) const { (*this)[row][steps - 1] = {}; }
};

// Neighbouring rows of one expert.
struct Tile {
  int expert;
  int first_row;
  int count;
};

// The rows of all experts, with no gaps, and their tiles.
class Grouping {
 public:
  Grouping(Carver& carver, int experts, int max_rows)
      : experts_(experts),
        starts_(carver.take<int>(experts + 1)),
        tiles_(carver.take<Tile>(max_rows / kTileTokens + std::min(experts, max_rows))) {}

  // To be filled before `arrange`.
  std::span<int> counts() const { return {starts_ + 1, static_cast<std::size_t>(experts_)}; }

  void arrange() {
    starts_[0] = 0;
    for (int expert = 0; expert < experts_; ++expert) {
      const int end = starts_[expert + 1] += starts_[expert];
      for (int row = starts_[expert]; row < end; row += kTileTokens) {
        tiles_[tile_count_++] = {expert, row, std::min(kTileTokens, end - row)};
      }
    }
  }

  int start(int expert) const { return starts_[expert]; }
  std::span<const Tile> tiles() const { return {tiles_, tile_count_}; }

 private:
  int experts_;
  int* starts_;
  Tile* tiles_;
  std::size_t tile_count_ = 0;
};

using Sums = BandSums::value_type;

// Calls finish(expert, row, band, sums) for every row, and every band of the weights' first `height` rows.
template <class Finish>
void for_each_band(const PackedMatrix& weights, int height, const Operand& tokens, const Grouping& grouping,
                   Finish finish) {
  const int bands = ceil_div(height, kBandRows);
  const auto multiply_band = supported_kernels().front().multiply;
  parallel_for(std::ssize(grouping.tiles()) * bands, [&](int64_t task, int /*worker*/) {
    const auto [expert, first_row, count] = grouping.tiles()[task / bands];
    const int band = static_cast<int>(task % bands);
    BandSums sums;
    multiply_band({weights, expert, band, tokens[first_row], count}, sums);
    for (int token = 0; token < count; ++token) finish(expert, first_row + token, band, sums[token]);
  });
}

Block scaled(const Sums::value_type& sums, float alpha) {
  Block block;
  std::ranges::transform(sums, block.begin(), [&](float sum) { return to_bf16(alpha * sum); });
  return block;
}

// Writes the band's part of a row of `width` results.
void store_band(BFloat16Bits* row, int width, int band, const Sums& sums, float alpha) {
  const std::array<Block, 2> sides = {scaled(sums[0], alpha), scaled(sums[1], alpha)};
  const auto results = std::bit_cast<std::array<BFloat16Bits, kBandRows>>(sides);
  const int first = band * kBandRows;
  std::copy_n(results.begin(), std::min(kBandRows, width - first), row + first);
}

Block as_operand(const Block& block, const ExpertNumbers& scales, int expert) {
  return scales.data == nullptr ? block : dequantized(quantized(block, scales[expert]));
}

struct LayerScratch {
  Carver carver;
  Grouping grouping;
  int* route_rows;
  Operand inputs;  // and later the experts' outputs, which are no larger
  Operand activations;

  LayerScratch(const Layer& layer, void* workspace)
      : carver(workspace),
        grouping(carver, layer.routes.experts, layer.routes.count()),
        route_rows(carver.take<int>(layer.routes.count())),
        inputs(carver, layer.routes.count(), layer.gate_up),
        activations(carver, layer.routes.count(), layer.down) {}
};

// A counting sort. Each route gets its rank among its expert's, to which gather adds the expert's start.
void rank_routes(const Routes& routes, LayerScratch& scratch) {
  const std::span<int> counts = scratch.grouping.counts();
  std::ranges::fill(counts, 0);
  for (int route = 0; route < routes.count(); ++route) {
    const int expert = routes.expert(route / routes.top_k, route % routes.top_k);
    scratch.route_rows[route] = expert < 0 ? kNoRow : counts[expert]++;
  }
  scratch.grouping.arrange();
}

// Few tokens are not worth a thread.
template <class Function>
void for_each_token(int tokens, Function function) {
  constexpr int kTokensPerTask = 8;
  parallel_for(ceil_div(tokens, kTokensPerTask), [&](int64_t task, int /*worker*/) {
    const int first = static_cast<int>(task) * kTokensPerTask;
    for (int token = first; token < std::min(tokens, first + kTokensPerTask); ++token) function(token);
  });
}

// As the product takes it.
Block received_block(const Arrivals& arrivals, int row, int column) {
  const unsigned char* values = arrivals.rows + arrivals.format.values_at(row, column);
  if (arrivals.format.quantized) {
    QuantizedBlock block{.scale = arrivals.rows[arrivals.format.scale_at(row, column)]};
    std::copy_n(values, block.codes.size(), block.codes.begin());
    return dequantized(block);
  }
  Block block;
  std::memcpy(block.data(), values, sizeof(block));
  return block;
}

void gather(const Layer& layer, const LayerScratch& scratch) {
  for_each_token(layer.routes.tokens, [&](int token) {
    const int source = layer.arrivals ? layer.arrivals->row(token) : token;
    for (int choice = 0; choice < layer.routes.top_k; ++choice) {
      const int expert = layer.routes.expert(token, choice);
      if (expert < 0) continue;
      const int row = scratch.route_rows[token * layer.routes.top_k + choice] +=
          scratch.grouping.start(expert);
      scratch.inputs.clear_padding(row);
      scratch.activations.clear_padding(row);
      for (int column = 0; column < layer.hidden; column += kBlockColumns) {
        const Block block = layer.arrivals
                                ? received_block(*layer.arrivals, source, column)
                                : as_operand(load_block(layer.x, source, column), layer.input_scales, expert);
        store_block(scratch.inputs[row], column, block);
      }
    }
  });
}

int live_rows(const Padding& padding) {
  int rows = 0;
  for (int expert = 0; expert < padding.experts; ++expert) rows += padding.count(expert);
  return rows;
}

struct PaddedScratch {
  Carver carver;
  Grouping grouping;
  Operand tokens;

  PaddedScratch(const PaddedProduct& product, void* workspace)
      : carver(workspace),
        grouping(carver, product.padding.experts, live_rows(product.padding)),
        tokens(carver, live_rows(product.padding), product.weights) {}
};

void expand(const PaddedProduct& product, const PaddedScratch& scratch) {
  parallel_for(std::ssize(scratch.grouping.tiles()), [&](int64_t tile, int /*worker*/) {
    const auto [expert, first_row, count] = scratch.grouping.tiles()[tile];
    for (int row = first_row; row < first_row + count; ++row) {
      scratch.tokens.clear_padding(row);
      for (int column = 0; column < product.tokens.columns; column += kBlockColumns) {
        const int rank = row - scratch.grouping.start(expert);
        store_block(scratch.tokens[row], column,
                    dequantized(load_block(product.tokens, expert, rank, column)));
      }
    }
  });
}

}  // namespace

std::size_t workspace_bytes(const Layer& layer) { return LayerScratch(layer, nullptr).carver.bytes(); }

void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace) {
  LayerScratch scratch(layer, workspace.data);
  rank_routes(layer.routes, scratch);
  gather(layer, scratch);

  const auto activate = [&](int expert, int row, int band, const Sums& sums) {
    const Block block = activated(scaled(sums[0], layer.gate_alphas[expert]),
                                  scaled(sums[1], layer.up_alphas[expert]), layer.activation);
    store_block(scratch.activations[row], band * kBlockColumns,
                as_operand(block, layer.inner_scales, expert));
  };
  for_each_band(layer.gate_up, 2 * layer.inner, scratch.inputs, scratch.grouping, activate);

  auto* outputs = reinterpret_cast<BFloat16Bits*>(scratch.inputs.data);
  const auto store = [&](int expert, int row, int band, const Sums& sums) {
    store_band(outputs + int64_t{row} * layer.hidden, layer.hidden, band, sums, layer.down_alphas[expert]);
  };
  for_each_band(layer.down, layer.hidden, scratch.activations, scratch.grouping, store);

  combine({.rows = outputs,
           .route_rows = scratch.route_rows,
           .weights = layer.route_weights,
           .out = out,
           .row_count = layer.routes.count(),
           .tokens = layer.routes.tokens,
           .top_k = layer.routes.top_k,
           .columns = layer.hidden});
}

std::size_t workspace_bytes(const PaddedProduct& product) {
  return PaddedScratch(product, nullptr).carver.bytes();
}

void multiply(const PaddedProduct& product, Workspace workspace) {
  PaddedScratch scratch(product, workspace.data);
  for (int expert = 0; expert < product.padding.experts; ++expert) {
    scratch.grouping.counts()[expert] = product.padding.count(expert);
  }
  scratch.grouping.arrange();
  expand(product, scratch);

  const auto store = [&](int expert, int row, int band, const Sums& sums) {
    const int rank = row - scratch.grouping.start(expert);
    const float alpha = product.alphas[expert];
    if (const auto& gated = product.gated) {
      const Block block = activated(scaled(sums[0], alpha), scaled(sums[1], alpha), gated->activation);
      store_block(gated->out, expert, rank, band * kBlockColumns, quantized(block, gated->scales[expert]));
    } else {
      const int64_t padded_row = int64_t{expert} * product.padding.capacity + rank;
      store_band(product.out + padded_row * product.rows, product.rows, band, sums, alpha);
    }
  };
  for_each_band(product.weights, product.rows, scratch.tokens, scratch.grouping, store);
}

void combine(const Combination& combination) {
  constexpr int kChunk = 512;  // columns, whose sums stay on the stack
  const int64_t columns = combination.columns;
  for_each_token(combination.tokens, [&](int64_t token) {
    for (int64_t first = 0; first < columns; first += kChunk) {
      const int64_t width = std::min<int64_t>(kChunk, columns - first);
      std::array<float, kChunk> sums{};
      for (int choice = 0; choice < combination.top_k; ++choice) {
        const int row = combination.route_rows[token * combination.top_k + choice];
        if (row < 0 || row >= combination.row_count) continue;
        const BFloat16Bits* values = combination.rows + row * columns + first;
        const float weight = nearest_bf16(combination.weights.at(token, choice));
        for (int i = 0; i < width; ++i) sums[i] += nearest_bf16(from_bf16(values[i]) * weight);
      }
      std::transform(sums.begin(), sums.begin() + width, combination.out + token * columns + first, to_bf16);
    }
  });
}

void plan(const Dispatch& dispatch) {
  const int routes = dispatch.routes.count();
  std::fill_n(dispatch.tallies, dispatch.ranks, Tally{});
  for (int route = 0; route < routes; ++route) {
    dispatch.address(route);
    const auto [ticket, row] = dispatch.buckets[route];
    if (ticket != Dispatch::kNoBucket)
      dispatch.places[route].tickets = dispatch.tallies[ticket / 2].tickets++;
    if (row != Dispatch::kNoBucket) dispatch.places[route].rows = dispatch.tallies[row / 2].rows++;
  }
  for (int route = 0; route < routes; ++route) dispatch.list(route);
}

void pack(const Departures& departures) {
  const RowFormat format = departures.format;
  unsigned char* rows = departures.rows;
  for_each_token(departures.row_count, [&](int row) {
    for (int column = 0; column < format.columns; column += kBlockColumns) {
      const Block block = load_block(departures.x, departures.token(row), column);
      if (format.quantized) {
        const auto [codes, scale] = quantized(block, departures.sources[row].scale);
        std::ranges::copy(codes, rows + format.values_at(row, column));
        rows[format.scale_at(row, column)] = scale;
      } else {
        std::memcpy(rows + format.values_at(row, column), block.data(), sizeof(block));
      }
    }
    if (!format.quantized) return;
    std::fill(rows + format.scale_at(row, format.columns), rows + format.values_at(row + 1, 0), 0);
  });
}

}  // namespace tilesieve::moe::cpu
