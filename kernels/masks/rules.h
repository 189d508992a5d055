// What each builder means. A rule gives the bounds of one key, whatever values its tensors hold.
#pragma once

#include "masks/documents.h"
#include "masks/plane_writer.h"

namespace tilesieve::masks {

// A key of one plane.
struct KeySite {
  int batch;
  int head;
  int token;
  int query_length;
  int key_length;

  // The query row at the key's own position, with both counted from the end.
  TS_PORTABLE int diagonal() const { return token + query_length - key_length; }
  TS_PORTABLE KeyBounds hidden_from(Range upper, Range lower) const {
    return KeyBounds::hiding(upper, lower, query_length);
  }
  TS_PORTABLE KeyBounds seen_by(Range rows) const {
    return hidden_from({0, rows.begin}, {rows.end, query_length});
  }
};

// The rows near a key's diagonal.
struct Band {
  bool causal;
  int left = kMaxTokens;  // the sides of a query's window
  int right = kMaxTokens;

  TS_PORTABLE Range rows(KeySite key) const {
    return {key.diagonal() - (causal ? 0 : right - 1), key.diagonal() + left};
  }
};

// The keys that no query sees.
struct Padding {
  IntegerView keep;     // [batch, keys], or absent
  IntegerView lengths;  // [batch], or absent

  TS_PORTABLE bool holds(KeySite key) const {
    return (keep.data != nullptr && keep.at(key.batch, key.token) == 0) ||
           (lengths.data != nullptr && key.token >= lengths.at(key.batch));
  }
};

struct IntervalRule {
  IntegerView bounds;  // [batch, heads, keys, columns]
  int columns;
  bool causal;

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    const auto column = [&](int index) {
      return at_most(bounds.at(key.batch, key.head, key.token, index), key.query_length);
    };
    if (causal) {
      return key.hidden_from({0, key.diagonal()}, {column(0), columns == 2 ? column(1) : key.query_length});
    }
    if (columns == 2) return key.seen_by({column(1), column(0)});
    return key.hidden_from({column(2), column(3)}, {column(0), column(1)});
  }
};

// Sliding windows and key padding.
struct WindowRule {
  Band band;
  int global_tokens;
  Padding padding;

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    if (padding.holds(key)) return KeyBounds::hiding_all();
    if (key.token < global_tokens) return key.seen_by(Band{band.causal}.rows(key));
    const Range rows = band.rows(key);
    const bool has_global_rows = global_tokens > 0 && !band.causal;
    const int global_rows = has_global_rows ? global_tokens + key.query_length - key.key_length : 0;
    return key.hidden_from({global_rows, rows.begin}, {rows.end, key.query_length});
  }
};

// Locator is OffsetTable or StartBitmap.
template <class Locator>
struct DocumentRule {
  Locator locator;
  Band band;
  Padding padding;

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    if (padding.holds(key)) return KeyBounds::hiding_all();
    const Range document = locator.document(key.batch, key.token);
    const Range rows = band.rows(key);
    return key.seen_by({greater(document.begin, rows.begin), lesser(document.end, rows.end)});
  }
};

struct PrefixRule {
  OffsetTable table;
  IntegerView prefix_lengths;  // [batch, documents]

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    const int document = table.find(key.batch, key.token);
    if (document < 0) return KeyBounds::hiding_all();
    const int begin = table.offset(key.batch, document);
    const bool in_prefix = key.token - begin < prefix_lengths.at(key.batch, document);
    return key.seen_by({in_prefix ? begin : key.token, table.offset(key.batch, document + 1)});
  }
};

// The table's documents are the parts of every group in turn: a prompt, then its answers.
struct SharedPromptRule {
  OffsetTable table;
  int parts_per_group;

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    const int part = table.find(key.batch, key.token);
    if (part < 0) return KeyBounds::hiding_all();
    const bool is_prompt = part % parts_per_group == 0;
    return key.seen_by({key.token, table.offset(key.batch, part + (is_prompt ? parts_per_group : 1))});
  }
};

// Some blocks of another mask's queries and keys.
struct SelectionRule {
  Planes source;
  IntegerView queries;  // [blocks]: the first of each, in rising order
  IntegerView keys;     // [blocks, 2]: where each begins and ends

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    const auto edge = [&](int side) {
      return at_most(keys.at(key.token / kMaskBlock, side), source.key_length);
    };
    const int token = edge(0) + key.token % kMaskBlock;
    if (token >= edge(1)) return KeyBounds::hiding_all();
    const auto [upper, lower] = source.bounds(key.batch * source.heads + key.head)[token];
    const auto below = [&](int row) { return queries_below(row, ceil_div(key.query_length, kMaskBlock)); };
    return key.hidden_from({below(upper.begin), below(upper.end)}, {below(lower.begin), below(lower.end)});
  }

  TS_PORTABLE int queries_below(int row, int blocks) const {
    int started = 0;
    while (started < blocks) {
      const int middle = (started + blocks) / 2;
      if (queries.at(middle) < row) {
        started = middle + 1;
      } else {
        blocks = middle;
      }
    }
    if (started == 0) return 0;
    return (started - 1) * kMaskBlock + lesser(row - at_most(queries.at(started - 1), row), kMaskBlock);
  }
};

}  // namespace tilesieve::masks
