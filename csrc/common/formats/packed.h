// Quantised weights as checkpoints hold them: codes packed along the inputs, and a scale for each block of them.
//
// A weight is value(code) * (scale * outer) in fp32, rounded to the type of the product. Every decoder gives those
// bits.
#pragma once

#include "common/formats/e2m1.h"
#include "common/formats/e4m3.h"
#include "common/formats/nf4.h"
#include "common/formats/scales.h"
#include "common/product.h"

namespace moefuse {

// python/moefuse/formats has the same numbers. The panels are `QuantizedWeights`, for inputs that are rounded to int8.
enum class Element : int { kFloat, kInt8, kInt4, kE2m1, kNf4, kE4m3, kInt8Panels, kInt4Panels };

constexpr int bits_of(Element element) { return element == Element::kInt8 || element == Element::kE4m3 ? 8 : 4; }

// What the 4-bit codes stand for. Integers count from 0 here, and have their zero point taken off.
struct Codebook {
  float value[16];

  static Codebook of(Element element) {
    Codebook book;
    for (int code = 0; code < 16; ++code)
      book.value[code] = element == Element::kE2m1  ? decode_e2m1(code)
                         : element == Element::kNf4 ? decode_nf4(code)
                                                    : code;
    return book;
  }
};

// Matrices [rows, columns], that is [out, in]. All arrays are dense.
struct PackedMatrices {
  Element element;
  int bits;
  int groups, rows, columns;
  int line_bytes;        // of a row
  const uint8_t* codes;  // the first of two in the low half of a byte
  Codebook codebook;

  // The rows are one part, or a gate half and an up half. Each starts its blocks anew, and has its own outer scale.
  int parts, part_rows;
  int block_rows, block_columns;
  int blocks_down, blocks_across;  // of a part
  ScaleType scale_type;
  const void* scales;    // [groups, parts, blocks_down, blocks_across]
  const uint8_t* zeros;  // like the scales; `usual_zero` if absent
  const float* outer;    // [groups, parts]; 1 if absent
  float usual_zero;
  bool is_mxfp4;  // E2M1 in blocks of 32, with E8M0 scales and no others

  MOEFUSE_INLINE const uint8_t* line(int group, int row) const {
    return codes + (int64_t{group} * rows + row) * line_bytes;
  }

  MOEFUSE_INLINE int part_of(int group, int row) const { return group * parts + (parts > 1 && row >= part_rows); }

  // The index of the row's first block.
  MOEFUSE_INLINE int64_t blocks_of(int group, int row) const {
    const unsigned in_part = row >= part_rows ? row - part_rows : row;
    return (int64_t{part_of(group, row)} * blocks_down + (block_rows > 1 ? in_part / block_rows : in_part)) *
           blocks_across;
  }

  MOEFUSE_INLINE float outer_of(int group, int row) const { return outer ? outer[part_of(group, row)] : 1; }
  MOEFUSE_INLINE float zero_of(int64_t block) const { return zeros ? zeros[block] : usual_zero; }

  MOEFUSE_INLINE uint32_t scale_word(int64_t block) const {
    const int size = scale_type.bytes;
    return size == 1   ? static_cast<const uint8_t*>(scales)[block]
           : size == 2 ? static_cast<const uint16_t*>(scales)[block]
                       : static_cast<const uint32_t*>(scales)[block];
  }

  MOEFUSE_INLINE float scale_of(int64_t block) const { return scale_type.decode(scale_word(block)); }

  // Whether any scale can be read as part of a whole word, at an offset of 32 bits.
  bool has_scales_in_words() const {
    const int64_t bytes = blocks_of(groups, 0) * scale_type.bytes;
    return bytes % 4 == 0 && bytes >> 32 == 0;
  }

  // For kernels whose lanes each take 16 bytes of a line: whether the one or two scales of those lie in one word.
  bool comes_in_chunks() const {
    return groups > 0 && rows > 0 && columns > 0 && line_bytes % 16 == 0 && int64_t{rows} * line_bytes >> 31 == 0 &&
           has_scales_in_words() && column_shift() >= (bits == 4 && scale_type.bytes == 4 ? 5 : 4);
  }

  // The same matrices with the usual zero taken off the codebook, which spares a decoder the subtraction.
  PackedMatrices centred() const {
    PackedMatrices w = *this;
    for (float& value : w.codebook.value) value -= usual_zero;
    return w;
  }

  // For kernels that do not divide: the shift from a row of a part, or a column, to its block; -1 if there is none.
  int row_shift() const { return shift_for(block_rows, part_rows); }
  int column_shift() const { return shift_for(block_columns, columns); }
  static int shift_for(int block, int extent) {
    return block >= extent ? 30 : block & (block - 1) ? -1 : __builtin_ctz(block);
  }

  // `book` holds the codebook's values, wherever they are quickest to look up.
  MOEFUSE_INLINE float value_of(uint32_t code, const float* book) const {
    return bits == 4 ? book[code] : element == Element::kE4m3 ? decode_e4m3(code) : float(code);
  }
};

// A product whose kernel decodes the weights as it goes. They take the place of `product.b`.
struct PackedProduct {
  Product product;
  PackedMatrices w;
  bool backward;  // whether the depth runs along the matrices' rows, as in dgrad
  bool in_order;  // whether each sum must be taken in the order that a large batch has
};

// Decodes a window of the matrices into floats. Groups without rows are left out.
struct Decode {
  PackedMatrices w;
  Window window;
  Indices ends;
  Floats out;  // at the window's first group
  int64_t group_stride, row_stride;

  MOEFUSE_INLINE bool is_needed(int group) const { return ends[group] > (group > 0 ? ends[group - 1] : 0); }
};

}  // namespace moefuse
