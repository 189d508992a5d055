// The order in which persistent blocks take their work.
#pragma once

#include "common/divisor.h"

namespace tilesieve {

// A stream is a batch entry and the query heads that one work item spans. Streams are taken in sections whose
// data fit in L2 together, and within a section all streams advance side by side, rank by rank.
struct Streams {
  int count;
  Divisor per_batch;
  Divisor heads;  // of each
  Divisor per_section;
  // The short section comes first: the last needs all its light tiles to fill in around the heavy ones.
  Divisor in_first_section = count % per_section;

  struct Section {
    int first;
    Divisor width;
  };
  struct Place {
    int stream;
    int rank;
  };

  TS_PORTABLE int batch(int stream) const { return stream / per_batch; }
  TS_PORTABLE int first_head(int stream) const { return stream % per_batch * heads; }

  TS_PORTABLE Section section(int stream) const {
    if (stream < in_first_section) return {0, in_first_section};
    return {stream - (stream - in_first_section) % per_section, per_section};
  }

  // For streams of `ranks` places each.
  TS_PORTABLE Place place(int position, Divisor ranks) const {
    const auto [first, width] = section(position / ranks);
    const int within = position - first * ranks;
    return {first + within % width, within / width};
  }
};

// Blocks draw numbered tickets, each for one tile of one stream. A mask ranks its tiles, the heaviest first.
struct Schedule {
  Streams streams;
  Divisor tiles;  // of each stream
  // A tile of global tokens can outlast a whole section, and would then run alone at the end of the launch.
  // So the top ranks of the last streams have a second, earlier ticket, which is the valid one for an
  // outlier.
  int early_streams;
  Divisor early_ranks;

  struct Ticket {
    Streams::Place place;
    bool has_twin;
    bool early;
  };

  TS_PORTABLE int tickets() const { return streams.count * tiles + early_streams * early_ranks; }

  TS_PORTABLE Ticket read(int ticket) const {
    const int first = streams.count - early_streams;
    const int extra = early_streams * early_ranks;
    const int start = extra == 0 ? 0 : streams.section(first).first * tiles;
    if (ticket >= start && ticket < start + extra) {
      return {{first + (ticket - start) / early_ranks, (ticket - start) % early_ranks}, true, true};
    }
    const Streams::Place place = streams.place(ticket < start ? ticket : ticket - extra, tiles);
    return {place, place.stream >= first && place.rank < early_ranks, false};
  }

  // work(rank) counts the tiles that an item of the ticket's stream meets.
  template <class Work>
  TS_PORTABLE bool is_valid(Ticket ticket, Work work) const {
    return !ticket.has_twin || ticket.early == (work(ticket.place.rank) > 3 * work(tiles / 2) + 8);
  }
};

}  // namespace tilesieve
