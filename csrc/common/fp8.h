// Products of E4M3 operands and the casts that make those, described without torch. A value is its code times a scale.
#pragma once

#include "common/formats/e4m3.h"
#include "common/routing.h"

namespace moefuse {

// The values along the depth that share a scale, unless a whole row does.
constexpr int kFp8Block = 128;

// Scales are found from the bits of magnitudes, which sort as integers do and put NaN above infinity.
MOEFUSE_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7fffffffu; }

// The scale that brings the greatest magnitude to the top of the range. It is not finite if that is not.
MOEFUSE_INLINE float tight_scale(uint32_t greatest) {
  constexpr uint32_t kLeast = 27u << 23;  // 2^-100, so that zeros have a scale with a reciprocal
  return bit_cast<float>(greatest > kLeast ? greatest : kLeast) * (1 / kGreatestE4m3);
}

// The next power of two. Neighbouring blocks then often have the same scale, which saves the kernel some work.
MOEFUSE_INLINE float power_scale(uint32_t greatest) {
  if (greatest >= 0x7f800000u) return bit_cast<float>(0x7fc00000u);
  return bit_cast<float>((bit_cast<uint32_t>(tight_scale(greatest)) + 0x7fffffu) & 0x7f800000u);
}

// The scale of the block before, or 0 if there is none, as long as that suits this block too: a GEMM must convert its
// sums wherever a scale changes. A new one leaves room for greater values. It costs no precision, since E4M3 still has
// eight binades of normal values below the block's greatest.
MOEFUSE_INLINE float lasting_scale(uint32_t greatest, float before) {
  const float least = power_scale(greatest);
  return before >= least && (before <= 64 * least || greatest == 0) ? before : 8 * least;
}

// Of A: [blocks, rows] or, with a `block_stride` of 0, [rows]. They are gathered if A is.
struct RowScales {
  const float* data;
  int64_t block_stride;
};

// Of B: one for each 128 columns and each block of the depth. Without `data` they are 1.
struct ColumnScales {
  const float* data = nullptr;
  int64_t group_stride = 0;
  int column_stride = 0, depth_stride = 0;
  int part_columns = 0;  // The blocks start anew at this column.

  // Of the first block of the depth.
  MOEFUSE_INLINE const float* of(int group, int column) const {
    const int block = column < part_columns ? column / kFp8Block
                                            : ceil_div(part_columns, kFp8Block) + (column - part_columns) / kFp8Block;
    return data + group * group_stride + int64_t{block} * column_stride;
  }
};

// Both operands are K-major. Their codes move in pairs, as if they were 16-bit values, so the depth and the strides in
// `pairs` count pairs; its extensions really have 16 bits.
//
// Where the groups split the depth, each has whole blocks of it. A block of an operand is then a panel [outer, 128] of
// its own, and `group_stride` leads to the next.
struct Fp8Product {
  Product pairs;
  RowScales a_scales;
  ColumnScales b_scales;
};

// codes[row] = source[row] / scales[row].
struct CastRows {
  int rows, width;
  Floats source;
  int64_t source_stride;
  uint8_t* codes;  // dense
  float* scales;
  Order sorted = {};  // If it has rows, these are they, and those past its last group are left out.

  MOEFUSE_INLINE bool skips(int row) const { return sorted.rows > 0 && !sorted.is_grouped(row); }
};

// Casts matrices in blocks of 128 x 128. It speaks of the lines in which they are stored, whichever axis those are.
struct CastMatrices {
  int groups, lines, length;
  Floats source;  // or, if `is_cast`, codes: those keep their scales, and are only moved
  bool is_cast;
  int64_t group_stride, line_stride;

  bool flips;  // whether the result's lines run across the source's
  uint8_t* codes;
  int64_t codes_group_stride, codes_line_stride;
  int codes_length;  // Zeros fill its lines up to this, within the last block.
  float* scales;
  int64_t scales_group_stride, scales_line_stride, scales_length_stride;
};

// wgrad's depth is the rows, in panels of 128. Each group starts a new one, and zeros fill its last.
struct Panels {
  struct Rows {
    int first, count;
  };

  int most;
  int32_t* ends;  // [groups], in pairs of rows; malformed if the groups' own are
  Rows* rows;     // [most]; unused ones have none

  static int most_for(const Order& order) { return order.rows / kFp8Block + order.experts; }
};

struct ListPanels {
  Order order;
  Panels panels;
};

// Casts rows in one pass for dgrad, for wgrad or for both.
struct CastSlots {
  static constexpr int kRun = 4;  // Scales last, if they can, for so many blocks of a row or panels of a column.

  Order order;
  Panels panels;
  int parts, part_width;  // The blocks along a row start anew with each part.
  Floats source;          // dense

  // For dgrad, with a scale for each 128 values of a row. Zeros fill each part to whole blocks.
  uint8_t* row_codes = nullptr;  // [rows, parts * padded part_width]
  float* row_scales = nullptr;   // [blocks, rows]

  // For wgrad, with a scale for each 128 values of a column. The rows are first multiplied by the scales of the other
  // operand's, which then needs none.
  uint8_t* panel_codes = nullptr;  // [panels, width, 128]
  float* panel_scales = nullptr;   // [panels, width]
  const float* other_scales = nullptr;
  Gather other_rows = {};

  MOEFUSE_INLINE int part_blocks() const { return ceil_div(part_width, kFp8Block); }
  MOEFUSE_INLINE int width() const { return parts * part_width; }
};

// That other operand: panels[panel, column, i] = codes[row i of the panel, or the row that it gathers][column].
struct TransposeCodes {
  Panels panels;
  int width;
  const uint8_t* codes;  // dense
  Gather gather;
  uint8_t* out;
};

}  // namespace moefuse
