// The unfused neighborhood products on the CPU. A strip's slots are spread into a dense [key][query] block
// against each key tile, or picked from one, so the arithmetic is that of the fused passes.
#include <vector>

#include "attention/box_plan.h"
#include "attention/cpu.h"
#include "attention/cpu/arena.h"
#include "attention/cpu/slots.h"
#include "attention/cpu/tokens.h"
#include "runtime/halves.h"

namespace tilesieve::attention::cpu {
namespace {

using Target = WindowProduct::Target;

constexpr int kKeyTile = 64;
using Mask = NeighborhoodMask<kStrip, kKeyTile>;

template <class T, class Element>
class ProductWorker {
 public:
  ProductWorker(const WindowProduct& product, const NeighborhoodParams& params, Arena& arena)
      : product_(product),
        mask_(params, 0, 0),
        mover_{product.element, supported_kernels<T>().front()},
        query_rows_(arena.tokens<T>(kStrip, product.size)),
        query_columns_(arena.strip<T>(product.size)),
        key_rows_(arena.tokens<T>(kKeyTile, product.size)),
        block_(arena.strip<T>(kKeyTile)) {}

  void run(Head head, int tile) {
    head_ = head;
    if (product_.target == Target::kSlots) return find_slots(tile);
    if (product_.target == Target::kQueries) return sum_keys(tile);
    sum_queries(tile);
  }

 private:
  void find_slots(int query_tile) {
    select_queries(query_tile);
    mover_.load(product_.queries, head_, queries_.tokens, product_.size, T{1}, query_rows_);
    mover_.kernels.transpose(query_rows_, kStrip, product_.size, query_columns_);
    for_each_key_tile([&] {
      mover_.kernels.multiply({.a = key_rows_.from(keys_.seen().begin),
                               .b = query_columns_,
                               .c = block_,
                               .rows = keys_.seen_count(),
                               .columns = kStrip,
                               .depth = product_.size});
      for_each_slot([](Element& slot, T score) { slot = static_cast<Element>(score); });
    });
  }

  void sum_keys(int query_tile) {
    select_queries(query_tile);
    std::fill(query_columns_[0], query_columns_[product_.size], T{0});
    for_each_key_tile([&] {
      spread_slots();
      mover_.kernels.multiply({.a = key_rows_.from(keys_.seen().begin),
                               .transpose_a = true,
                               .b = block_,
                               .c = query_columns_,
                               .rows = product_.size,
                               .columns = kStrip,
                               .depth = keys_.seen_count(),
                               .accumulate = true});
    });
    mover_.kernels.transpose(query_columns_, product_.size, kStrip, query_rows_);
    store(query_rows_, product_.queries, queries_.tokens);
  }

  void sum_queries(int key_tile) {
    keys_.select(mask_, key_tile);
    std::fill(key_rows_[0], key_rows_[kKeyTile], T{0});
    for_each_tile(mask_.query_tiles(key_tile), [&](int query_tile) {
      select_queries(query_tile);
      mover_.load(product_.queries, head_, queries_.tokens, product_.size, T{1}, query_rows_);
      keys_.face(mask_, mask_.cover(query_tile, key_tile), queries_);
      spread_slots();
      mover_.kernels.multiply({.a = block_,
                               .b = query_rows_,
                               .c = key_rows_.from(keys_.seen().begin),
                               .rows = keys_.seen_count(),
                               .columns = product_.size,
                               .depth = kStrip,
                               .accumulate = true});
    });
    store(key_rows_, product_.keys, keys_.tokens({0, kKeyTile}));
  }

  // Positions are coded with digits as wide as the window. A key's code, less that of the first key of a
  // query's window, is the pair's slot.
  Pitches pitches() const {
    const WindowAxis* axes = product_.neighborhood.axes;
    return {1, axes[0].window, axes[0].window * axes[1].window};
  }

  void select_queries(int query_tile) {
    const BoxSlots box(mask_.queries(), query_tile);
    queries_.select(query_tile, box.tokens());
    const auto starts = box.window_codes(pitches());
    for (int lane = 0; lane < kStrip; ++lane) {
      slot_offsets_[lane] = offset_of(product_.slots, head_, queries_.tokens[lane]) -
                            starts[lane] * product_.slots.channel_stride;
    }
  }

  // Calls `use` with each key tile of the strip loaded.
  template <class Use>
  void for_each_key_tile(Use use) {
    for_each_tile(mask_.key_tiles(queries_.tile), [&](int key_tile) {
      keys_.select(mask_, key_tile);
      keys_.face(mask_, mask_.cover(queries_.tile, key_tile), queries_);
      mover_.load(product_.keys, head_, keys_.tokens(keys_.seen()), product_.size, T{1},
                  key_rows_.from(keys_.seen().begin));
      use();
    });
  }

  // Calls use(slot, its place in the block) for each visible pair.
  template <class Use>
  void for_each_slot(Use use) {
    auto* slots = static_cast<Element*>(product_.slots.data);
    const std::int64_t step = product_.slots.channel_stride;
    keys_.for_each_pair(BoxSlots(mask_.keys(), keys_.tile()).codes(pitches()),
                        [&](int row, int lane, int code) {
                          use(slots[slot_offsets_[lane] + code * step], block_[row][lane]);
                        });
  }

  void spread_slots() {
    std::fill(block_[0], block_[keys_.seen_count()], T{0});
    for_each_slot([](Element slot, T& weight) { weight = static_cast<T>(slot); });
  }

  void store(Matrix<T> rows, const Operand& operand, std::span<const int> tokens) const {
    for (int row = 0; row < std::ssize(tokens); ++row) {
      if (tokens[row] >= 0) mover_.store(rows[row], T{1}, operand, head_, tokens[row], product_.size);
    }
  }

  const WindowProduct& product_;
  Mask mask_;
  TokenMover<T> mover_;
  Matrix<T> query_rows_;
  Matrix<T> query_columns_;
  Matrix<T> key_rows_;
  Matrix<T> block_;
  Head head_{};
  StripQueries queries_{0};
  KeySlots<Mask> keys_;
  std::array<std::int64_t, kStrip> slot_offsets_{};  // of where a key with code 0 would have its slot
};

// The side that is written has fixed boxes, and the other's float.
NeighborhoodParams plan(const WindowProduct& product) {
  if (product.target != Target::kKeys) {
    return plan_boxes(product.neighborhood, kStrip, kKeyTile, Placement::kFloating);
  }
  const NeighborhoodParams swapped = plan_boxes(product.neighborhood, kKeyTile, kStrip, Placement::kFloating);
  return {.grid = swapped.grid, .queries = swapped.keys, .keys = swapped.queries};
}

template <class T, class Element>
void multiply_in(const WindowProduct& product) {
  const NeighborhoodParams params = plan(product);
  const auto make_workers = [&](Arena& arena) {
    std::vector<ProductWorker<T, Element>> workers;
    workers.reserve(runtime::worker_count());
    for (int worker = 0; worker < runtime::worker_count(); ++worker)
      workers.emplace_back(product, params, arena);
    return workers;
  };
  // A few tiles for each worker, whatever the tensors' size.
  Arena sizes;
  make_workers(sizes);
  std::vector<std::byte> scratch(sizes.bytes());
  Arena arena({scratch.data(), scratch.size()});
  auto workers = make_workers(arena);

  const int tiles = product.target == Target::kKeys ? params.keys.count : params.queries.count;
  for_each_item(product.batch, product.heads, tiles,
                [&](Head head, int tile, int worker) { workers[worker].run(head, tile); });
}

}  // namespace

void multiply(const WindowProduct& product) {
  switch (product.element) {
    case ElementType::kFloat16:
      multiply_in<float, runtime::Float16>(product);
      break;
    case ElementType::kBFloat16:
      multiply_in<float, runtime::BFloat16>(product);
      break;
    case ElementType::kFloat32:
      multiply_in<float, float>(product);
      break;
    case ElementType::kFloat64:
      multiply_in<double, double>(product);
      break;
  }
}

}  // namespace tilesieve::attention::cpu
