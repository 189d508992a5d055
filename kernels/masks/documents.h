// Finds the document that holds a token, from offsets or from position ids.
#pragma once

#include "masks/integers.h"
#include "masks/mask.h"

namespace tilesieve::masks {

// Document i holds the tokens from offset i up to offset i + 1.
struct OffsetTable {
  IntegerView offsets;  // [batch, documents + 1]
  int documents;
  int tokens;

  TS_PORTABLE int offset(int batch, int index) const { return at_most(offsets.at(batch, index), tokens); }

  // -1 for a token that lies in no document. If the offsets decrease, the result still holds the token.
  TS_PORTABLE int find(int batch, int token) const {
    int low = -1;
    int high = documents + 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (offset(batch, middle) <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low == documents ? -1 : low;
  }

  TS_PORTABLE Range document(int batch, int token) const {
    const int index = find(batch, token);
    return index < 0 ? Range{0, 0} : Range{offset(batch, index), offset(batch, index + 1)};
  }
};

// The tokens at which documents start. A chunk of tokens has 32 words with a bit for each token, and a digest
// with a bit for each word that is not zero, so that a search crosses a long document a chunk at a time.
struct StartBitmap {
  static constexpr int kChunk = 32 * 32;

  uint32_t* storage;  // for each batch entry: all words, then all digests
  int tokens;

  TS_PORTABLE int chunks() const { return ceil_div(tokens, kChunk); }
  TS_PORTABLE int64_t words_per_entry() const { return int64_t{chunks()} * (32 + 1); }
  TS_PORTABLE uint32_t* words(int batch) const { return storage + batch * words_per_entry(); }
  TS_PORTABLE uint32_t* digests(int batch) const { return words(batch) + int64_t{chunks()} * 32; }

  TS_PORTABLE Range document(int batch, int token) const {
    return {start_up_to(batch, token), start_after(batch, token)};
  }

 private:
  // Ends because token 0 is always a start.
  TS_PORTABLE int start_up_to(int batch, int token) const {
    int word = token / 32;
    uint32_t starts = words(batch)[word] & low_bits(token % 32 + 1);
    if (starts == 0) {
      int chunk = word / 32;
      uint32_t digest = digests(batch)[chunk] & low_bits(word % 32);
      while (digest == 0) digest = digests(batch)[--chunk];
      word = chunk * 32 + highest_bit(digest);
      starts = words(batch)[word];
    }
    return word * 32 + highest_bit(starts);
  }

  TS_PORTABLE int start_after(int batch, int token) const {
    int word = token / 32;
    uint32_t starts = words(batch)[word] & ~low_bits(token % 32 + 1);
    if (starts == 0) {
      int chunk = word / 32;
      uint32_t digest = digests(batch)[chunk] & ~low_bits(word % 32 + 1);
      while (digest == 0) {
        if (++chunk == chunks()) return tokens;
        digest = digests(batch)[chunk];
      }
      word = chunk * 32 + lowest_bit(digest);
      starts = words(batch)[word];
    }
    return word * 32 + lowest_bit(starts);
  }
};

}  // namespace tilesieve::masks
