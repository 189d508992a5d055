#include "attention/decode/checks.h"

#include <algorithm>
#include <array>

#include "attention/checks.h"
#include "masks/check.h"
#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::attention::decode {
namespace {

using runtime::require;
using runtime::shape;
using runtime::size;
using runtime::stride;

const int* checked_integers(NamedTensor given, const Tensor& q, int rank, const char* later_axes) {
  const auto& [name, tensor] = given;
  require(tensor.device == q.device, name, " is on ", tensor.device, ", but must be on q's device, ",
          q.device);
  require(tensor.dtype == runtime::kInt32, name, " has dtype ", tensor.dtype, ", but must be int32");
  require(tensor.ndim == rank && size(tensor, 0) == size(q, 0), name, " has shape ", shape(tensor),
          ", but must be [", size(q, 0), later_axes, "]");
  require(runtime::is_aligned(runtime::data(tensor), sizeof(int)), name, " starts at ", runtime::data(tensor),
          ", which must be a multiple of its element's size");
  return runtime::data<const int>(tensor);
}

// Pages, in the shape of the cache that they stand for and with their own strides. It points to itself.
class AsUnpaged {
 public:
  AsUnpaged(const Tensor& pages, std::int64_t batch, std::int64_t capacity)
      : sizes_{batch, capacity, size(pages, 2), size(pages, 3)},
        strides_{stride(pages, 0), stride(pages, 1), stride(pages, 2), stride(pages, 3)},
        tensor_(pages) {
    tensor_.shape = sizes_.data();
    tensor_.strides = strides_.data();
  }
  AsUnpaged(const AsUnpaged&) = delete;
  AsUnpaged& operator=(const AsUnpaged&) = delete;

  const Tensor& tensor() const { return tensor_; }

 private:
  std::array<std::int64_t, 4> sizes_;
  std::array<std::int64_t, 4> strides_;
  Tensor tensor_;
};

Call checked_paged(const TensorChecks& checks, AttentionInputs inputs, const Tensor& table) {
  const OperandShape q = checked_shape({"q", inputs.q});
  const OperandShape k = checked_shape({"k", inputs.k});
  checks.operand({"k", inputs.k}, {k.batch, k.tokens, k.heads, q.channels}, Access::kRead);
  const int value_size = checked_shape({"v", inputs.v}).channels;
  checks.operand({"v", inputs.v}, {k.batch, k.tokens, k.heads, value_size}, Access::kRead);
  require(k.tokens > 0, "k has shape ", shape(inputs.k), ", but a page must hold at least one key");
  const int* entries = checked_integers({"page_table", table}, inputs.q, 2, ", max pages");
  require(size(table, 1) <= kMaxTokens / k.tokens, "page_table has ", size(table, 1), " pages of ", k.tokens,
          " keys for each sequence, but the capacity may be at most ", kMaxTokens);

  const int capacity = static_cast<int>(size(table, 1)) * k.tokens;
  const AsUnpaged keys(inputs.k, q.batch, capacity);
  const AsUnpaged values(inputs.v, q.batch, capacity);
  inputs.k = keys.tensor();
  inputs.v = values.tensor();
  Call call = Call::of(checked_problem(inputs));
  call.cache = {.page_table = entries,
                .table_batch_stride = stride(table, 0),
                .table_page_stride = stride(table, 1),
                .capacity = capacity,
                .pages = k.batch,
                .page_size = k.tokens};
  return call;
}

void narrow(Reach& reach, const masks::Window& window) {
  masks::check_window(window);
  const auto narrowed = [](int distance, masks::Window::Side side) {
    return static_cast<int>(std::min<std::int64_t>(distance, side.value_or(distance)));
  };
  reach.left = narrowed(reach.left, window.left);
  reach.right = narrowed(reach.right, window.right);
}

}  // namespace

Call checked_call(const DecodeInputs& inputs) {
  const TensorChecks checks({"q", inputs.q});  // which refuses FP8
  const AttentionInputs plain = {.q = inputs.q,
                                 .k = inputs.k,
                                 .v = inputs.v,
                                 .mask = inputs.mask,
                                 .scale = inputs.scale,
                                 .softcap = inputs.softcap,
                                 .sink = inputs.sink};
  Call call =
      inputs.page_table ? checked_paged(checks, plain, *inputs.page_table) : Call::of(checked_problem(plain));
  require<Unsupported>(size(inputs.q, 0) * size(inputs.q, 1) <= kMaxTokens / size(inputs.q, 2),
                       "q has shape ", shape(inputs.q), ", but decoding takes at most ", kMaxTokens,
                       " rows in all");
  if (inputs.lengths) {
    call.cache.lengths = checked_integers({"lengths", *inputs.lengths}, inputs.q, 1, "");
    call.cache.length_stride = stride(*inputs.lengths, 0);
  }
  narrow(call.reach, inputs.window);
  if (inputs.causal) call.reach.right = 1;
  return call;
}

void check_values(const DecodeInputs& inputs, const Call& call, Stream stream) {
  const Problem& problem = call.problem;
  if (problem.device.device_type != kDLCPU && !runtime::debug_can_read(problem.device, stream)) return;

  Cache cache = call.cache;
  std::optional<runtime::HostTensor> lengths;
  if (inputs.lengths) {
    cache.lengths = runtime::data<const int>(lengths.emplace(*inputs.lengths, stream).tensor());
    for (int batch = 0; batch < problem.batch; ++batch) {
      const int length = cache.lengths[batch * cache.length_stride];
      require(length == cache.length(batch), "lengths[", batch, "] is ", length,
              ", but must be from 0 to the capacity, ", cache.capacity);
    }
  }
  if (!inputs.page_table) return;

  const runtime::HostTensor table(*inputs.page_table, stream);
  cache.page_table = runtime::data<const int>(table.tensor());
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Sequence sequence = {cache.length(batch), problem.query_length, call.reach};
    const Range keys = sequence.keys_seen_by({0, problem.query_length});
    for (int key = keys.begin; key < keys.end; key += cache.page_size - key % cache.page_size) {
      require(cache.has(cache.page(batch, key)), "page_table[", batch, ", ", key / cache.page_size, "] is ",
              cache.page(batch, key), ", but must name one of k's ", cache.pages, " pages");
    }
  }
}

}  // namespace tilesieve::attention::decode
