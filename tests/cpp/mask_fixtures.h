// Interval masks for the tests: as FlashMask states them, and as the library prepares them.
#pragma once

#include <array>
#include <random>
#include <vector>

#include "masks/intervals.h"
#include "tilesieve/mask.h"

namespace tilesieve::fixtures {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  // Both ends are included.
  int between(int low, int high) { return std::uniform_int_distribution<int>(low, high)(engine_); }

  // Half of the lengths lie on a tile's edge or next to one.
  int length(int limit) {
    if (between(0, 1) == 0) return between(0, limit);
    return clamped((between(0, 1) == 0 ? 64 : 80) * between(0, limit / 80) + between(-1, 1), 0, limit);
  }

 private:
  std::mt19937 engine_;
};

// The bounds of one batch entry and one head.
struct ColumnMask {
  bool causal;
  int columns;
  int query_length;
  int key_length;
  std::vector<int> bounds;  // [keys, columns]

  // `of_key` gives the first `columns` of four bounds.
  template <class OfKey>
  static ColumnMask from(bool causal, int columns, int query_length, int key_length, OfKey of_key) {
    ColumnMask mask{causal, columns, query_length, key_length, {}};
    for (int key = 0; key < key_length; ++key) {
      const std::array<int, 4> values = of_key(key);
      mask.bounds.insert(mask.bounds.end(), values.begin(), values.begin() + columns);
    }
    return mask;
  }

  bool visible(int query, int key) const {
    const int* c = bounds.data() + int64_t{key} * columns;
    if (causal && key > query + key_length - query_length) return false;
    if (causal) return columns == 1 ? query < c[0] : query < c[0] || query >= c[1];
    if (columns == 2) return query < c[0] && query >= c[1];
    return (query < c[0] || query >= c[1]) && (query < c[2] || query >= c[3]);
  }
};

template <std::size_t kRank>
Tensor int32_tensor(int* data, std::array<int64_t, kRank>& shape) {
  return {data, {kDLCPU, 0}, kRank, {kDLInt, 32, 1}, shape.data(), nullptr, 0};
}

class PreparedMask {
 public:
  static constexpr int kPoison = -12345;

  explicit PreparedMask(ColumnMask mask)
      : query_length_(mask.query_length),
        key_length_(mask.key_length),
        words_(mask_words(query_length_, key_length_), kPoison) {
    std::array<int64_t, 4> bounds_shape = {1, 1, key_length_, mask.columns};
    std::array<int64_t, 3> storage_shape = {1, 1, std::ssize(words_)};
    masks::prepare(
        masks::Intervals{int32_tensor(mask.bounds.data(), bounds_shape), mask.causal, query_length_},
        int32_tensor(words_.data(), storage_shape), {}, nullptr);
  }

  const std::vector<int>& words() const { return words_; }

  template <int kQueryTile>
  IntervalMask<kQueryTile, 128> tiled() const {
    return {{query_length_, key_length_, words_.data(), 0, 0, 1}, 0, 0};
  }

 private:
  int query_length_;
  int key_length_;
  std::vector<int> words_;
};

// The benchmark masks of FlashMask, but for the two random ones and the two that need no bounds.
enum class Family : std::uint8_t {
  kSlidingWindow,
  kCausalDocument,
  kDocument,
  kGlobalSlidingWindow,
  kCausalBlockwise,
  kPrefixLmDocument,
  kPrefixLmCausal,
  kQkSparse,
};
inline constexpr int kFamilies = 8;

struct Document {
  int prefix;
  int length;
  bool skips_own_keys = false;
};

inline ColumnMask family_mask(Family family, const std::vector<Document>& documents) {
  std::vector<Range> extent_of;
  std::vector<Document> document_of;
  for (const Document& document : documents) {
    const int begin = static_cast<int>(extent_of.size());
    extent_of.insert(extent_of.end(), document.length, {begin, begin + document.length});
    document_of.insert(document_of.end(), document.length, document);
  }
  const int tokens = static_cast<int>(extent_of.size());
  const int window = tokens / 16;
  const int globals = 16;
  const int last_begin = tokens - documents.back().length;

  using Bounds = std::array<int, 4>;
  const auto mask = [&](bool causal, int columns, auto of_key) {
    return ColumnMask::from(causal, columns, tokens, tokens,
                            [&](int j) { return of_key(j, extent_of[j].begin, extent_of[j].end); });
  };
  switch (family) {
    case Family::kSlidingWindow:
      return mask(true, 1, [&](int j, int, int) { return Bounds{j + window}; });
    case Family::kCausalDocument:
      return mask(true, 1, [&](int, int, int end) { return Bounds{end}; });
    case Family::kDocument:
      return mask(false, 2, [&](int, int begin, int end) { return Bounds{end, begin}; });
    case Family::kGlobalSlidingWindow:
      return mask(false, 4, [&](int j, int, int) {
        return j < globals ? Bounds{} : Bounds{j + window + 1, tokens, globals, j - window};
      });
    case Family::kCausalBlockwise:
      return mask(true, 2, [&](int, int, int end) { return Bounds{end, last_begin}; });
    case Family::kPrefixLmDocument:
      return mask(false, 2, [&](int j, int begin, int end) {
        return Bounds{end, j < begin + document_of[j].prefix ? begin : j};
      });
    case Family::kPrefixLmCausal:
      return mask(false, 2, [&](int j, int, int) { return Bounds{tokens, j < tokens / 2 ? 0 : j}; });
    case Family::kQkSparse:
      return mask(true, 2,
                  [&](int j, int, int end) { return Bounds{j, document_of[j].skips_own_keys ? end : j}; });
  }
  return {};
}

inline std::vector<Document> random_documents(Random& random, int count, int longest) {
  std::vector<Document> documents(count);
  for (Document& document : documents) {
    document.length = 1 + random.length(longest);
    document.prefix = random.between(0, document.length);
    document.skips_own_keys = random.between(0, 2) == 0;
  }
  return documents;
}

// Any of the four forms. Bounds hold for a stretch of keys, so that whole tiles are hidden or visible, and
// they may lie outside the queries, cross the diagonal or overlap.
inline ColumnMask arbitrary_mask(Random& random, int limit) {
  const bool causal = random.between(0, 1) == 1;
  const int columns = (causal ? 1 : 2) * random.between(1, 2);
  const int query_length = random.length(limit);
  const int stretch = std::array{1, 50, 128, 300}[random.between(0, 3)];
  std::array<int, 4> bounds{};
  return ColumnMask::from(causal, columns, query_length, random.length(limit), [&](int key) {
    if (key % stretch != 0) return bounds;
    for (int& bound : bounds) {
      const int far = random.between(0, 1) == 0 ? kIntMax : -kIntMax - 1;
      bound = random.between(0, 7) == 0 ? far : random.length(query_length + 2) - random.between(0, 1);
    }
    return bounds;
  });
}

}  // namespace tilesieve::fixtures
