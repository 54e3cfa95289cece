// The casts to FP8, and the sums of a product in it.
#include "cpu/product.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

using torch::stable::Tensor;

constexpr int kPairsInBlock = kFp8Block / 2;

// Casts value(0) to value(count - 1), and returns their scale. `put(i, code)` takes the codes.
template <class ScaleFor, class Value, class Put>
float cast_together(int count, ScaleFor scale_for, Value value, Put put) {
  uint32_t greatest = 0;
  for (int i = 0; i < count; ++i) greatest = std::max(greatest, magnitude_bits(value(i)));
  const float scale = scale_for(greatest), reciprocal = 1 / scale;
  for (int i = 0; i < count; ++i) put(i, encode_e4m3(value(i) * reciprocal));
  return scale;
}

template <class Value>
Tensor matrix_of(int height, int width, Value value) {
  const Tensor matrix = torch::stable::empty({height, width}, kRealType<float>);
  auto* values = static_cast<float*>(matrix.data_ptr());
  in_parallel(height, width, [&](int64_t line) {
    for (int i = 0; i < width; ++i) values[line * width + i] = value(line, i);
  });
  return matrix;
}

}  // namespace

Tensor fp8_sums(const Fp8Product& product, int group, Range rows, Range depth) {
  const Product& pairs = product.pairs;
  const bool in_panels = pairs.split == Split::kDepth;
  const auto code = [&](const Operand& operand, int layer, int outer, int64_t k) {
    if (in_panels) layer = k / kFp8Block, k %= kFp8Block;
    return decode_e4m3(
        *advance<const uint8_t>(operand.data, 2 * (layer * operand.group_stride + outer * operand.outer_stride) + k));
  };
  const int64_t first = 2 * int64_t{depth.begin};
  const Tensor a = matrix_of(rows.size(), 2 * depth.size(), [&](int line, int i) {
    const int row = gathered(pairs.gather, rows.begin + line);
    if (row < 0) return 0.f;
    return code(pairs.a, 0, row, first + i) *
           product.a_scales.data[(first + i) / kFp8Block * product.a_scales.block_stride + row];
  });
  const ColumnScales& scales = product.b_scales;
  const Tensor b = matrix_of(pairs.columns.count, 2 * depth.size(), [&](int column, int i) {
    return code(pairs.b, group, column, first + i) *
           (scales.data ? scales.of(group, column)[int64_t{i} / kFp8Block * scales.depth_stride] : 1);
  });
  const Tensor sums = torch::stable::empty({rows.size(), pairs.columns.count}, kRealType<float>);
  multiply_into(sums, a, torch::stable::transpose(b, 0, 1));
  return sums;
}

void run(const CastRows& cast) {
  in_parallel(cast.rows, cast.width, [&](int64_t row) {
    if (cast.skips(row)) return;
    cast.scales[row] = cast_together(
        cast.width, tight_scale, [&](int i) { return cast.source.get<float>(row * cast.source_stride + i); },
        [&](int i, uint8_t code) { cast.codes[row * cast.width + i] = code; });
  });
}

void run(const CastMatrices& cast) {
  const int down = ceil_div(cast.lines, kFp8Block), along = ceil_div(cast.length, kFp8Block);
  in_parallel(int64_t{cast.groups} * down * along, int64_t{kFp8Block} * kFp8Block, [&](int64_t block) {
    const int64_t group = block / along / down, top = block / along % down, left = block % along;
    const auto line_of = [&](int i) { return top * kFp8Block + i / kFp8Block; };
    const auto place_of = [&](int i) { return left * kFp8Block + i % kFp8Block; };
    const auto exists = [&](int i) { return line_of(i) < cast.lines && place_of(i) < cast.length; };
    const auto index = [&](int i) { return group * cast.group_stride + line_of(i) * cast.line_stride + place_of(i); };
    const auto put = [&](int i, uint8_t code) {
      const int64_t line = cast.flips ? place_of(i) : line_of(i), place = cast.flips ? line_of(i) : place_of(i);
      if (line < (cast.flips ? cast.length : cast.lines) && place < cast.codes_length)
        cast.codes[group * cast.codes_group_stride + line * cast.codes_line_stride + place] = code;
    };
    if (cast.is_cast) {
      for (int i = 0; i < kFp8Block * kFp8Block; ++i)
        put(i, exists(i) ? static_cast<const uint8_t*>(cast.source.data)[index(i)] : 0);
      return;
    }
    cast.scales[group * cast.scales_group_stride + top * cast.scales_line_stride + left * cast.scales_length_stride] =
        cast_together(
            kFp8Block * kFp8Block, power_scale,
            [&](int i) { return exists(i) ? cast.source.get<float>(index(i)) : 0.f; }, put);
  });
}

void run(const ListPanels& list) {
  const auto ranges = checked_ranges(list.order.ends, list.order.experts, list.order.rows);
  int count = 0;
  for (int group = 0; group < list.order.experts; ++group) {
    for (int first = ranges[group].begin; first < ranges[group].end; first += kFp8Block)
      list.panels.rows[count++] = {first, std::min(kFp8Block, ranges[group].end - first)};
    list.panels.ends[group] = count * kPairsInBlock;
  }
  std::fill(list.panels.rows + count, list.panels.rows + list.panels.most, Panels::Rows{});
}

void run(const CastSlots& cast) {
  constexpr int kRun = CastSlots::kRun;
  const int64_t width = cast.width(), blocks = int64_t{cast.parts} * cast.part_blocks();
  const auto after = [](float before) { return [=](uint32_t greatest) { return lasting_scale(greatest, before); }; };
  const auto cast_row = [&](int64_t row) {
    float scale = 0;
    for (int block = 0; block < blocks; ++block) {
      const int first = block % cast.part_blocks() * kFp8Block;
      const int64_t start = row * width + block / cast.part_blocks() * int64_t{cast.part_width} + first;
      cast.row_scales[int64_t{block} * cast.order.rows + row] = scale = cast_together(
          kFp8Block, after(block % kRun ? scale : 0),
          [&](int i) { return first + i < cast.part_width ? cast.source.get<float>(start + i) : 0.f; },
          [&](int i, uint8_t code) { cast.row_codes[(row * blocks + block) * kFp8Block + i] = code; });
    }
  };
  const auto cast_column = [&](int64_t panel, int64_t column) {
    const Panels::Rows rows = cast.panels.rows[panel];
    const auto value = [&](int i) {
      const int other = i < rows.count ? gathered(cast.other_rows, rows.first + i) : -1;
      return other < 0 ? 0.f : cast.source.get<float>((rows.first + i) * width + column) * cast.other_scales[other];
    };
    float* scale = cast.panel_scales + panel * width + column;
    *scale = cast_together(kFp8Block, after(panel % kRun ? scale[-width] : 0), value, [&](int i, uint8_t code) {
      cast.panel_codes[(panel * width + column) * kFp8Block + i] = code;
    });
  };
  in_parallel(ceil_div(cast.panels.most, kRun), width * kFp8Block * kRun, [&](int64_t run) {
    for (int64_t panel = run * kRun; panel < std::min<int64_t>((run + 1) * kRun, cast.panels.most); ++panel) {
      const Panels::Rows rows = cast.panels.rows[panel];
      for (int i = 0; cast.row_codes && i < rows.count; ++i) cast_row(rows.first + i);
      for (int64_t column = 0; cast.panel_codes && rows.count > 0 && column < width; ++column)
        cast_column(panel, column);
    }
  });
}

void run(const TransposeCodes& transpose) {
  const int64_t width = transpose.width;
  in_parallel(transpose.panels.most, width * kFp8Block, [&](int64_t panel) {
    const Panels::Rows rows = transpose.panels.rows[panel];
    for (int i = 0; i < kFp8Block && rows.count > 0; ++i) {
      const int row = i < rows.count ? gathered(transpose.gather, rows.first + i) : -1;
      for (int64_t column = 0; column < width; ++column)
        transpose.out[(panel * width + column) * kFp8Block + i] = row < 0 ? 0 : transpose.codes[row * width + column];
    }
  });
}

}  // namespace moefuse::cpu
