#include "masks/check.h"

#include <string_view>

#include "masks/prepared.h"
#include "masks/steps.h"
#include "masks/values.h"
#include "runtime/check.h"
#include "runtime/device.h"
#include "runtime/settings.h"

namespace tilesieve::masks {
namespace {

using runtime::fail;
using runtime::require;
using runtime::shape;

// Keeps every grid below 2^31 blocks.
constexpr int64_t kMaxPlanes = 1 << 24;

// A tensor argument. Its first axis is the batch, which it may lack.
struct Argument {
  std::string_view name;
  const Tensor& tensor;
  int rank;               // with the batch axis
  std::string_view axes;  // after the batch axis

  int64_t batch() const { return size_from_end(tensor, rank); }
  int last_size() const { return static_cast<int>(size_from_end(tensor, 1)); }

  // One value as the caller would index it, such as "lengths[2, 7]".
  std::string element(std::initializer_list<int64_t> index) const {
    return runtime::concat(name, runtime::Shape{std::span(index).last(tensor.ndim)});
  }
};

void check_count(std::string_view name, int64_t count) {
  require(count >= 0 && count <= kMaxTokens, name, " is ", count, ", but must be from 0 to ", kMaxTokens);
}

void check_index_type(const Argument& argument) {
  const DLDataType type = argument.tensor.dtype;
  require(type == runtime::kInt32 || type == runtime::kInt64, argument.name, " is ", type,
          ", but must be int32 or int64");
}

void check_tokens_of(const Argument& argument, int64_t tokens) {
  require(argument.last_size() == tokens, argument.name, " has shape ", shape(argument.tensor),
          ", but its last axis must match the ", tokens, " tokens");
}

int64_t common_batch(const Argument& a, const Argument& b) {
  require(a.batch() == b.batch() || a.batch() == 1 || b.batch() == 1, a.name, " has shape ", shape(a.tensor),
          " and ", b.name, " ", shape(b.tensor), ", but their batch sizes must match, or one must be 1");
  return a.batch() == 1 ? b.batch() : a.batch();
}

Requirements requirements(int64_t batch, int64_t heads, std::optional<int64_t> query_length, int64_t tokens,
                          int64_t workspace_words_per_entry = 0) {
  check_count("tokens", tokens);
  check_count("query_length", query_length.value_or(tokens));
  require(batch * heads <= kMaxPlanes, "batch times mask heads is ", batch * heads, ", but must be at most ",
          kMaxPlanes);
  return {batch, heads, query_length.value_or(tokens), tokens,
          batch * workspace_words_per_entry * sizeof(int)};
}

class Checker {
 public:
  explicit Checker(std::optional<Destination> destination) : destination_(destination) {}

  Requirements operator()(const Intervals& mask) const {
    const Tensor& tensor = mask.bounds;
    require(tensor.ndim == 4 && tensor.shape[1] > 0, "bounds has shape ", shape(tensor),
            ", but must be [batch, heads, keys, columns] with at least one head");
    const Argument bounds = {"bounds", tensor, 4, "heads, keys, columns"};
    check_indices(bounds);
    const int columns = bounds.last_size();
    require(columns == 2 || columns == (mask.causal ? 1 : 4), "bounds has shape ", shape(tensor),
            ", but its last axis must be ", mask.causal ? "1 or 2 when causal" : "2 or 4 when not causal");
    return requirements(tensor.shape[0], tensor.shape[1], mask.query_length, tensor.shape[2]);
  }

  Requirements operator()(const Documents& mask) const {
    const int given =
        int{mask.lengths.has_value()} + int{mask.offsets.has_value()} + int{mask.position_ids.has_value()};
    check_window(mask.window);
    if (given == 1 && mask.lengths) {
      const Argument lengths = {"lengths", *mask.lengths, 2, "documents"};
      check_lengths(lengths, mask.tokens);
      return requirements(batch_with_keep(lengths, mask), 1, {}, mask.tokens, lengths.last_size() + 1);
    }
    if (given == 1 && mask.offsets) {
      const Argument offsets = {"offsets", *mask.offsets, 2, "documents + 1"};
      check_offsets(offsets, mask.tokens);
      return requirements(batch_with_keep(offsets, mask), 1, {}, mask.tokens);
    }
    if (given == 1 && mask.position_ids) {
      const Argument ids = {"position_ids", *mask.position_ids, 2, "tokens"};
      check_indices(ids);
      check_tokens_of(ids, mask.tokens);
      const StartBitmap bitmap = {nullptr, ids.last_size()};
      return requirements(batch_with_keep(ids, mask), 1, {}, mask.tokens, bitmap.words_per_entry());
    }
    fail("exactly one of lengths, offsets and position_ids is needed, but ", given, " were given");
  }

  Requirements operator()(const SlidingWindow& mask) const {
    check_window(mask.window);
    check_count("global_tokens", mask.global_tokens);
    const Requirements needs = requirements(1, 1, mask.query_length, mask.tokens);
    // Queries before the first position would be a third interval to hide.
    require(mask.causal || mask.global_tokens == 0 || needs.query_length <= mask.tokens, "query_length is ",
            needs.query_length, ", but with global tokens and no causality it must be at most tokens, ",
            mask.tokens);
    return needs;
  }

  Requirements operator()(const PrefixLm& mask) const {
    const Argument prefixes = {"prefix_lengths", mask.prefix_lengths, 2, "documents"};
    const Argument lengths = {"lengths", mask.lengths, 2, "documents"};
    check_indices(prefixes);
    check_lengths(lengths, mask.tokens);
    require(prefixes.last_size() == lengths.last_size(), "prefix_lengths has shape ", shape(prefixes.tensor),
            " and lengths ", shape(lengths.tensor), ", but each document needs one prefix");
    const int64_t batch = common_batch(prefixes, lengths);
    check_prefixes(prefixes, lengths, batch);
    return requirements(batch, 1, {}, mask.tokens, lengths.last_size() + 1);
  }

  Requirements operator()(const SharedPrompt& mask) const {
    const Argument groups = {"groups", mask.groups, 3, "groups, 1 + answers"};
    check_lengths(groups, mask.tokens);
    require(groups.last_size() > 0, "groups has shape ", shape(mask.groups),
            ", but each group needs a prompt");
    const int64_t parts = size_from_end(mask.groups, 2) * groups.last_size();
    check_count("the number of prompts and answers in groups", parts);
    return requirements(groups.batch(), 1, {}, mask.tokens, parts + 1);
  }

  Requirements operator()(const KeyPadding& mask) const {
    check_window(mask.window);
    if (mask.keep && !mask.lengths) {
      return requirements(checked_keep(*mask.keep, mask.tokens).batch(), 1, mask.query_length, mask.tokens);
    }
    if (mask.lengths && !mask.keep) {
      check_key_lengths(*mask.lengths, mask.tokens);
      return requirements(mask.lengths->shape[0], 1, mask.query_length, mask.tokens);
    }
    fail("exactly one of keep and lengths is needed, but ", mask.keep ? "both were" : "neither was",
         " given");
  }

  Requirements operator()(const Selection& mask) const {
    const Tensor& storage = mask.source.storage;
    check_storage(mask.source);
    check_place_and_shape({"source", storage, 3, "heads, words"});
    const Requirements needs =
        requirements(storage.shape[0], storage.shape[1], mask.query_length, mask.key_length);
    const auto check_blocks = [&](const char* name, const Tensor& tensor,
                                  std::initializer_list<int64_t> sizes) {
      require(runtime::has_shape(tensor, sizes), name, " has shape ", shape(tensor), ", but must have ",
              runtime::Shape{sizes});
      check_indices({name, tensor, tensor.ndim, ""});
    };
    check_blocks("queries", mask.queries, {ceil_div<int64_t>(mask.query_length, kMaskBlock)});
    check_blocks("keys", mask.keys, {ceil_div<int64_t>(mask.key_length, kMaskBlock), 2});
    return needs;
  }

 private:
  void check_place_and_shape(const Argument& argument) const {
    const Tensor& tensor = argument.tensor;
    if (destination_) {
      require(tensor.device == destination_->device, argument.name, " is on ", tensor.device,
              ", but the mask is being built on ", destination_->device);
    }
    require(tensor.ndim == argument.rank || tensor.ndim == argument.rank - 1, argument.name, " has shape ",
            shape(tensor), ", but must be [", argument.axes, "] or [batch, ", argument.axes, "]");
    for (const int64_t size : shape(tensor).sizes) {
      require(size <= kMaxTokens, argument.name, " has shape ", shape(tensor), ", but no axis may exceed ",
              kMaxTokens);
    }
  }

  void check_indices(const Argument& argument) const {
    check_place_and_shape(argument);
    check_index_type(argument);
  }

  Argument checked_keep(const Tensor& tensor, int64_t tokens) const {
    const Argument keep = {"keep", tensor, 2, "tokens"};
    check_place_and_shape(keep);
    const DLDataType type = tensor.dtype;
    const bool is_integer =
        (type.code == kDLInt || type.code == kDLUInt) && type.bits >= 8 && type.bits <= 64;
    require(type == runtime::kBool || (is_integer && type.lanes == 1), "keep is ", type,
            ", but must be bool or an integer");
    check_tokens_of(keep, tokens);
    return keep;
  }

  int64_t batch_with_keep(const Argument& documents, const Documents& mask) const {
    return mask.keep ? common_batch(documents, checked_keep(*mask.keep, mask.tokens)) : documents.batch();
  }

  // A graph's values do not exist yet while it is being captured.
  bool can_read(const Argument& argument) const {
    if (argument.tensor.device.device_type == kDLCPU) return true;
    if (!destination_ || destination_->device.device_type != kDLCUDA || !runtime::debug_enabled())
      return false;
    const runtime::ContextGuard context(runtime::device(destination_->device.device_id));
    return !runtime::is_capturing(destination_->stream);
  }

  Stream stream() const { return destination_ ? destination_->stream : nullptr; }
  HostIntegers read(const Argument& argument) const { return {argument.tensor, argument.rank, stream()}; }

  // Of documents, or of the parts of groups.
  void check_lengths(const Argument& lengths, int64_t tokens) const {
    check_indices(lengths);
    if (!can_read(lengths)) return;
    const HostIntegers values = read(lengths);
    const bool grouped = lengths.rank == 3;
    const int64_t rows = size_from_end(lengths.tensor, grouped ? 2 : 1);
    const int columns = grouped ? lengths.last_size() : 1;
    for (int entry = 0; entry < lengths.batch(); ++entry) {
      int64_t total = 0;
      for (int row = 0; row < rows; ++row) {
        for (int column = 0; column < columns; ++column) {
          const int64_t length = values.at(entry, row, column);
          if (length < 0 || length > kMaxTokens) {
            check_count(grouped ? lengths.element({entry, row, column}) : lengths.element({entry, row}),
                        length);
          }
          total += length;
        }
      }
      if (total > tokens) {
        fail(lengths.name, lengths.batch() > 1 ? runtime::concat("[", entry, "]") : "", " add up to ", total,
             ", but must add up to at most the ", tokens, " tokens");
      }
    }
  }

  void check_offsets(const Argument& offsets, int64_t tokens) const {
    check_indices(offsets);
    require(offsets.last_size() > 0, "offsets has shape ", shape(offsets.tensor),
            ", but must start with a 0");
    if (!can_read(offsets)) return;
    const HostIntegers values = read(offsets);
    for (int entry = 0; entry < offsets.batch(); ++entry) {
      int64_t previous = values.at(entry, 0);
      if (previous != 0) fail(offsets.element({entry, 0}), " is ", previous, ", but offsets must start at 0");
      for (int index = 1; index < offsets.last_size(); ++index) {
        const int64_t offset = values.at(entry, index);
        if (offset < previous) {
          fail(offsets.element({entry, index}), " is ", offset, " after ", previous,
               ", but offsets must not decrease");
        }
        if (offset > tokens) {
          fail(offsets.element({entry, index}), " is ", offset, ", but must be at most the ", tokens,
               " tokens");
        }
        previous = offset;
      }
    }
  }

  void check_prefixes(const Argument& prefixes, const Argument& lengths, int64_t batch) const {
    if (!can_read(prefixes)) return;
    const HostIntegers values = read(prefixes);
    std::optional<HostIntegers> limits;
    if (can_read(lengths)) limits.emplace(lengths.tensor, lengths.rank, stream());
    for (int entry = 0; entry < batch; ++entry) {
      for (int index = 0; index < prefixes.last_size(); ++index) {
        const int64_t prefix = values.at(entry, index);
        const int64_t limit = limits ? limits->at(entry, index) : kMaxTokens;
        if (prefix < 0 || prefix > limit) {
          fail(prefixes.element({entry % prefixes.batch(), index}), " is ", prefix,
               ", but must be from 0 to the length of its document",
               limits ? runtime::concat(", ", limit) : "");
        }
      }
    }
  }

  void check_key_lengths(const Tensor& tensor, int64_t tokens) const {
    require(tensor.ndim == 1, "lengths has shape ", shape(tensor), ", but must be [batch]");
    const Argument lengths = {"lengths", tensor, 1, ""};
    check_indices(lengths);
    if (!can_read(lengths)) return;
    const HostIntegers values = read(lengths);
    for (int entry = 0; entry < lengths.batch(); ++entry) {
      const int64_t length = values.at(entry);
      if (length < 0 || length > tokens) {
        fail(lengths.element({entry}), " is ", length, ", but must be from 0 to the ", tokens, " tokens");
      }
    }
  }

  std::optional<Destination> destination_;
};

}  // namespace

void check_window(const Window& window) {
  const auto check_side = [&](const char* name, Window::Side side) {
    if (!side) return;
    require(*side >= 1, window.left == window.right ? "window" : name, " is ", *side,
            ", but must be at least 1");
  };
  check_side("window's left side", window.left);
  check_side("window's right side", window.right);
}

Requirements check(const Description& description) { return std::visit(Checker(std::nullopt), description); }

Requirements check(const Description& description, const Destination& destination) {
  return std::visit(Checker(destination), description);
}

}  // namespace tilesieve::masks

std::int64_t tilesieve::mask_words(std::int64_t query_length, std::int64_t key_length) {
  masks::check_count("query_length", query_length);
  masks::check_count("key_length", key_length);
  return PlaneLayout(static_cast<int>(query_length), static_cast<int>(key_length)).words();
}
