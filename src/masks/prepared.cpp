#include "masks/prepared.h"

#include "masks/interval_plane.h"
#include "masks/values.h"
#include "runtime/check.h"

namespace tilesieve::masks {

using runtime::require;
using runtime::shape;

void check_storage(const Mask& mask) {
  const Tensor& storage = mask.storage;
  const int64_t words = mask_words(mask.query_length, mask.key_length);
  require(storage.dtype == runtime::kInt32 && storage.ndim == 3 && storage.shape[2] == words,
          "the mask's storage is ", storage.dtype, " ", shape(storage), ", but for ", mask.query_length,
          " queries and ", mask.key_length, " keys it must be int32 [batch, heads, ", words, "]");
  require(runtime::is_contiguous(storage) && runtime::is_aligned(runtime::data(storage), alignof(KeyBounds)),
          "the mask's storage must be contiguous and aligned to 16 bytes");
}

MaskParams checked_params(const Mask& mask, int64_t batch, int64_t heads) {
  const Tensor& storage = mask.storage;
  const int64_t words = storage.shape[2];
  return {.query_length = static_cast<int>(mask.query_length),
          .key_length = static_cast<int>(mask.key_length),
          .planes = runtime::data<const int>(storage),
          .batch_stride = storage.shape[0] == 1 ? 0 : storage.shape[1] * words,
          .plane_stride = words,
          .heads_per_plane = static_cast<int>(heads / storage.shape[1]),
          .blocks = checked_blocks(mask, batch, heads)};
}

BlockFlags checked_blocks(const Mask& mask, int64_t batch, int64_t heads) {
  if (!mask.blocks) return {};
  const Tensor& blocks = *mask.blocks;
  const auto rows = ceil_div<int64_t>(mask.query_length, kMaskBlock);
  const auto columns = ceil_div<int64_t>(mask.key_length, kMaskBlock);
  require(blocks.dtype == runtime::kBool && blocks.ndim == 4 && blocks.shape[2] == rows &&
              blocks.shape[3] == columns,
          "the mask's blocks are ", blocks.dtype, " ", shape(blocks), ", but must be bool [batch, heads, ",
          rows, ", ", columns, "]");
  require(blocks.device == mask.storage.device, "the mask's blocks are on ", blocks.device,
          ", but must be on its storage's device, ", mask.storage.device);
  require(blocks.shape[0] == 1 || blocks.shape[0] == batch, "the mask's blocks have batch size ",
          blocks.shape[0], ", but must have 1 or ", batch);
  require(blocks.shape[1] > 0 && heads % blocks.shape[1] == 0, "the mask's blocks have ", blocks.shape[1],
          " heads, which must divide ", heads);
  const IntegerView view = integers(blocks, 4);
  return {runtime::data<const unsigned char>(blocks),
          view.strides[0],
          view.strides[1],
          view.strides[2],
          view.strides[3],
          static_cast<int>(heads / blocks.shape[1])};
}

}  // namespace tilesieve::masks
