// Neighborhood attention over an image, as a mask type whose tiles are boxes of pixels. It shows that the
// engine asks nothing of a mask beyond the AttentionMask concept.
#pragma once

#include "masks/mask.h"

namespace tilesieve::testing {

// One axis of the image. Near a border the window slides inwards, and keeps its size.
struct Axis {
  int length;
  int window;

  Range seen_by(int query) const {
    const int begin = clamped(query - window / 2, 0, length - window);
    return {begin, begin + window};
  }
  Range seen_by_any(Range queries) const {
    return {seen_by(queries.begin).begin, seen_by(queries.end - 1).end};
  }
  Range seen_by_all(Range queries) const {
    return {seen_by(queries.end - 1).begin, seen_by(queries.begin).end};
  }
  // At least the queries that see any of the keys.
  Range near(Range keys) const {
    return {greater(keys.begin - window, 0), lesser(keys.end + window, length)};
  }
};

struct Image {
  Axis y;
  Axis x;
};

struct Box {
  Range y;
  Range x;
};

struct Pixel {
  int y;
  int x;
};

// A rectangle of tiles, listed row by row.
struct TileBox {
  Box tiles;
  int tiles_across;

  int width() const { return tiles.x.end - tiles.x.begin; }
  int size() const { return (tiles.y.end - tiles.y.begin) * width(); }
  int operator[](int index) const {
    return (tiles.y.begin + index / width()) * tiles_across + tiles.x.begin + index % width();
  }
};

template <int kHeight, int kWidth>
struct BoxTiling {
  Image image;

  int across() const { return ceil_div(image.x.length, kWidth); }
  int count() const { return ceil_div(image.y.length, kHeight) * across(); }
  Pixel origin(int tile) const { return {tile / across() * kHeight, tile % across() * kWidth}; }
  Pixel pixel(int tile, int slot) const {
    return {origin(tile).y + slot / kWidth, origin(tile).x + slot % kWidth};
  }
  int token(int tile, int slot) const {
    const auto [y, x] = pixel(tile, slot);
    return y < image.y.length && x < image.x.length ? y * image.x.length + x : -1;
  }

  Box slots(int tile) const {
    const auto [y, x] = origin(tile);
    return {{y, y + kHeight}, {x, x + kWidth}};
  }
  Box pixels(int tile) const {
    const auto [y, x] = slots(tile);
    return {{y.begin, lesser(y.end, image.y.length)}, {x.begin, lesser(x.end, image.x.length)}};
  }
  TileBox meeting(Box box) const {
    return {{{box.y.begin / kHeight, ceil_div(box.y.end, kHeight)},
             {box.x.begin / kWidth, ceil_div(box.x.end, kWidth)}},
            across()};
  }
};

// The two tile shapes differ, and neither holds a whole number of the CPU back end's strips.
class BoxMask {
 public:
  static constexpr int kQueryTile = 6 * 8;
  static constexpr int kKeyTile = 4 * 5;
  static constexpr bool kStoresKeys = false;
  using Params = Image;
  using Key = Pixel;

  BoxMask(const Image& image, int /*batch*/, int /*head*/) : image_(image) {}

  BoxTiling<6, 8> queries() const { return {image_}; }
  BoxTiling<4, 5> keys() const { return {image_}; }

  TileBox key_tiles(int query_tile) const {
    const auto [y, x] = queries().pixels(query_tile);
    return keys().meeting({image_.y.seen_by_any(y), image_.x.seen_by_any(x)});
  }
  TileBox query_tiles(int key_tile) const {
    const auto [y, x] = keys().pixels(key_tile);
    return queries().meeting({image_.y.near(y), image_.x.near(x)});
  }

  Cover cover(int query_tile, int key_tile) const {
    const auto [y, x] = queries().pixels(query_tile);
    const Box key = keys().slots(key_tile);
    if (!image_.y.seen_by_any(y).meets(key.y) || !image_.x.seen_by_any(x).meets(key.x)) return Cover::kHidden;
    const bool full = image_.y.seen_by_all(y).contains(key.y) && image_.x.seen_by_all(x).contains(key.x);
    return full ? Cover::kFull : Cover::kPartial;
  }

  int query_tile_at(int rank) const { return queries().count() - 1 - rank; }
  int key_tile_at(int rank) const { return keys().count() - 1 - rank; }

  Key key(int key_tile, int slot) const { return keys().pixel(key_tile, slot); }

  uint32_t hidden_queries(Key key, int query_tile, int first_slot) const {
    uint32_t hidden = 0;
    for (int bit = 0; bit < 32; ++bit) {
      const auto [y, x] = queries().pixel(query_tile, first_slot + bit);
      const bool visible = image_.y.seen_by(y).contains({key.y, key.y + 1}) &&
                           image_.x.seen_by(x).contains({key.x, key.x + 1});
      if (!visible) hidden |= 1U << bit;
    }
    return hidden;
  }

  static bool unseen(Key /*key*/) { return false; }

 private:
  Image image_;
};

static_assert(AttentionMask<BoxMask>);

}  // namespace tilesieve::testing
