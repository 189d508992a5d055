// What ranks that share a layer's experts send each other. A rank gets a ticket for each route to one of its
// experts, and the rows of tokens that the tickets name. It answers each ticket with a row of results.
#pragma once

#include "moe/operands.h"

namespace tilesieve::moe {

// Each rank has a run of the experts. The first ranks have one more, if their number does not divide.
struct Shares {
  int experts;
  int ranks;

  TS_PORTABLE int first(int rank) const { return rank * (experts / ranks) + lesser(rank, experts % ranks); }

  TS_PORTABLE int owner(int expert) const {
    const int fewest = experts / ranks;
    const int with_more = experts % ranks;
    return expert < first(with_more) ? expert / (fewest + 1) : (expert - with_more) / fewest;
  }
};

// A number for each of the two things that travel.
struct Tally {
  int tickets;
  int rows;

  TS_PORTABLE void operator+=(Tally other) { *this = {tickets + other.tickets, rows + other.rows}; }
};

struct Ticket {
  int expert;  // counted over the whole layer
  int row;     // among those from the same rank
};

// A row is bfloat16, or else NVFP4: its codes, then its block scales, then zeros up to a multiple of 4 bytes.
struct RowFormat {
  int columns;
  bool quantized;

  TS_PORTABLE int padded_columns() const { return ceil_div(columns, kStepColumns) * kStepColumns; }

  TS_PORTABLE int bytes() const {
    return quantized ? columns / 2 + padded_columns() / kBlockColumns : 2 * columns;
  }

  TS_PORTABLE int64_t values_at(int row, int column) const {
    return int64_t{row} * bytes() + (quantized ? column / 2 : 2 * column);
  }

  TS_PORTABLE int64_t scale_at(int row, int column) const {
    return values_at(row, columns) + column / kBlockColumns;
  }
};

// What a row is made from.
struct RowSource {
  int token;
  float scale;
};

// Plans what one rank sends, in three steps: `address` for each route, a stable sort of the buckets into
// `places` and `tallies`, and `list` for each route. Tickets and rows are then in the order of their ranks.
struct Dispatch {
  static constexpr int kNoBucket = -1;

  // A token's routes share a row if they go to one rank under one global scale. The first of them carries it.
  struct Address {
    int expert;  // or -1
    int carrier;
  };

  Routes routes;  // over the whole layer
  int ranks;
  const float* scales;  // [routes.experts]; null if rows are not quantised

  Address* addresses;  // these three are scratch, with an entry for each route
  Tally* buckets;      // each is the index of the int in `tallies` that counts it
  Tally* places;       // within the buckets

  Tally* tallies;      // [ranks]
  int* route_tickets;  // [routes]: so also where each result comes back; or kNoRow
  Ticket* tickets;     // both have room for every route
  RowSource* sources;

  TS_PORTABLE int owner(int expert) const { return Shares{routes.experts, ranks}.owner(expert); }
  TS_PORTABLE float scale(int expert) const { return scales == nullptr ? 1 : scales[expert]; }

  TS_PORTABLE void address(int route) const {
    const int token = route / routes.top_k;
    const int choice = route % routes.top_k;
    const int expert = routes.expert(token, choice);
    addresses[route] = {expert, route};
    buckets[route] = {kNoBucket, kNoBucket};
    if (expert < 0) return;

    const int rank = owner(expert);
    int first = 0;
    for (; first < choice; ++first) {
      const int other = routes.expert(token, first);
      if (other >= 0 && owner(other) == rank && scale(other) == scale(expert)) break;
    }
    addresses[route].carrier = token * routes.top_k + first;
    buckets[route] = {2 * rank, first == choice ? 2 * rank + 1 : kNoBucket};
  }

  TS_PORTABLE void list(int route) const {
    const auto [expert, carrier] = addresses[route];
    route_tickets[route] = kNoRow;
    if (expert < 0) return;

    Tally start = {};
    for (int rank = owner(expert) - 1; rank >= 0; --rank) start += tallies[rank];
    const int ticket = start.tickets + places[route].tickets;
    const int row = places[carrier].rows;
    route_tickets[route] = ticket;
    tickets[ticket] = {expert, row};
    if (carrier == route) sources[start.rows + row] = {route / routes.top_k, scale(expert)};
  }
};

struct Departures {
  TokenMatrix x;
  int tokens;
  const RowSource* sources;  // [row_count]
  unsigned char* rows;       // aligned to 16 bytes
  int row_count;
  RowFormat format;

  TS_PORTABLE int token(int row) const { return clamped(sources[row].token, 0, tokens - 1); }
};

// What all ranks sent to this one, in their order.
struct Arrivals {
  const Ticket* tickets;
  const Tally* tallies;  // [ranks]
  int ranks;
  const unsigned char* rows;  // aligned to 16 bytes
  int row_count;              // not 0 if there are tickets
  RowFormat format;

  // One of the rows, whatever was sent.
  TS_PORTABLE int row(int ticket) const {
    int64_t at = tickets[ticket].row;
    int64_t tickets_through = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      tickets_through += tallies[rank].tickets;
      if (ticket < tickets_through) break;
      at += tallies[rank].rows;
    }
    return static_cast<int>(clamped<int64_t>(at, 0, row_count - 1));
  }
};

}  // namespace tilesieve::moe
