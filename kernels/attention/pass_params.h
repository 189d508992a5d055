// What the host passes to the memory-bound kernels around the main ones.
#pragma once

#include "common/divisor.h"

namespace tilesieve {

inline constexpr int kPassThreads = 256;

// A [batch, tokens, heads, size] tensor whose rows are contiguous and aligned to 16 bytes. Strides count
// bytes.
struct AlignedRows {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;  // below 2^32
  int64_t head_stride;

  TS_PORTABLE char* head(int batch, int head) const {
    return static_cast<char*>(data) + batch * batch_stride + head * head_stride;
  }
};

// A [batch, heads, queries] tensor; `data` is null if it is absent.
struct RowValues {
  float* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t token_stride;

  TS_PORTABLE float& at(uint32_t batch, uint32_t head, uint32_t token) const {
    return data[batch * batch_stride + head * head_stride + token * token_stride];
  }
};

struct Sinks {
  const float* data;  // null if absent
  int64_t stride;
};

// What an e4m3 operand is multiplied by: [batch, its heads].
struct Descale {
  const float* data;  // null for 1
  int64_t batch_stride;
  int64_t head_stride;

  TS_PORTABLE float at(int batch, int head) const {
    return data == nullptr ? 1 : data[batch * batch_stride + head * head_stride];
  }
};

struct Descales {
  Descale q;
  Descale k;  // of the extra keys too
  Descale v;
};

// The largest visible logit of each query in each block of keys: contiguous [batch, heads, queries, blocks].
struct BlockMaxima {
  void* data;  // wide; -infinity where nothing is visible
  int blocks;
  int shift;  // a block has 2^shift keys, and at least 16
};

template <int kQueryTile>
struct alignas(kQueryTile > 1 ? 16 : 8) RowTerms {
  float lse2[kQueryTile];   // in base 2; +infinity where a row has no gradient to give
  float delta[kQueryTile];  // dO . O - dLSE
};

// The backward pass's scratch, stored by query tile.
struct QueryScratch {
  void* row_terms;  // RowTerms; null if only those by token are wanted
  void* dq_sums;    // floats, one for each query and channel
  Divisor heads;
  Divisor tiles;
  // The terms as [batch, heads, queries], for a kernel whose query tiles are others. May be null.
  RowTerms<1>* by_token = nullptr;

  TS_PORTABLE int index(int batch, int head, int tile) const { return (batch * heads + head) * tiles + tile; }

  template <int kQueryTile>
  TS_PORTABLE RowTerms<kQueryTile>& terms(int index) const {
    return static_cast<RowTerms<kQueryTile>*>(row_terms)[index];
  }
};

template <class Masks>
struct DeltaParams {
  AlignedRows out;
  AlignedRows d_out;
  RowValues lse;
  RowValues d_lse;
  QueryScratch scratch;
  Masks mask;
  int* counters;  // the main kernels', to be zeroed
  int64_t counter_count;
  int value_chunks;  // groups of eight elements in a row of `out`
  int sum_quads;     // groups of four floats in a tile's sums of dQ; 0 if there are none
  // If positive, two sets of main kernels follow. So many counters belong to those for a short mask, and the
  // rest to the one that sums dQ. The set that does not suit the mask finds no tickets left.
  int short_mask_counters;
  int batch;
};

struct DsinkParams {
  QueryScratch scratch;
  Sinks sinks;
  float* d_sink;
  int batch;
};

struct PartsParams {
  struct Gradient {
    const float* parts;  // [batch, kv heads, parts_per_head, keys, size]
    void* sums;          // contiguous
    int row_quads;       // groups of four elements
  };

  Gradient gradients[2];
  int64_t rows;
  int key_length;
  int kv_heads;
  int parts_per_head;
};

struct GatherParams {
  const uint16_t* source;
  void* destination;  // contiguous
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t channel_stride;
  int64_t chunks;  // groups of eight elements
  int row_chunks;
  int tokens;
  int heads;
};

// A transposed tile of e4m3 values is square: smaller heads are filled up with zeros.
inline constexpr int kTransposedKeys = 128;

struct TransposeParams {
  AlignedRows values;
  AlignedRows transposed;  // a tile's tokens are its channels
  int keys;
  int tiles;
  int heads;
  int row_chunks;  // groups of 16 channels
};

struct KeylessParams {
  float* lse;  // contiguous
  Sinks sinks;
  int64_t rows;
  int heads;
  int query_length;
};

}  // namespace tilesieve
