// The order of a group's tiles.
#pragma once

#include "common/numbers.h"

namespace moefuse {

struct TilePlace {
  int row, column;
};

// Tiles go band by band, so that those in flight share rows of A and columns of B in L2. Within a band they run down
// one column and up the next. Tiles 2i and 2i + 1 are then in one column, and can share B, except at the turns of a
// last band of odd height.
MOEFUSE_INLINE TilePlace place_tile(int index, int row_tiles, int column_tiles) {
  // 132 tiles of 128 x 256 in flight read least as a square of about 16 by 8.
  constexpr int kBand = 16;
  int top = 0, height = row_tiles;
  if (2 * row_tiles >= 3 * kBand) {
    const int band_height = round_up(ceil_div(row_tiles, (row_tiles + kBand / 2) / kBand), 2);
    top = index / (band_height * column_tiles) * band_height;
    height = row_tiles - top < band_height ? row_tiles - top : band_height;
  }
  const int in_band = index - top * column_tiles;
  const int column = in_band / height, step = in_band - column * height;
  return {top + (column % 2 ? height - 1 - step : step), column};
}

}  // namespace moefuse
