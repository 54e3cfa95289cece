// Packed weights to floats.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

template <class T>
void decode_row(const PackedMatrices& w, int group, int row, T* out) {
  const uint8_t* codes = w.line(group, row);
  int64_t block = w.blocks_of(group, row);
  for (int64_t first = 0; first < w.columns; first += w.block_columns, ++block) {
    const float scale = w.scale_of(block) * w.outer_of(group, row), zero = w.zero_of(block);
    for (int64_t i = first; i < std::min<int64_t>(first + w.block_columns, w.columns); ++i) {
      const uint32_t code = w.bits == 8 ? codes[i] : codes[i / 2] >> i % 2 * 4 & 15;
      out[i] = narrow<T>((w.value_of(code, w.codebook.value) - zero) * scale);
    }
  }
}

}  // namespace

void run(const Decode& decode) {
  with_type(decode.out.dtype, [&](auto type) {
    for (int i = 0; i < decode.window.count; ++i) {
      const int group = decode.window.first + i;
      if (!decode.is_needed(group)) continue;
      auto* matrix = static_cast<decltype(type)*>(decode.out.data) + i * decode.group_stride;
      in_parallel(decode.w.rows, decode.w.columns,
                  [&](int64_t row) { decode_row(decode.w, group, row, matrix + row * decode.row_stride); });
    }
  });
}

}  // namespace moefuse::cpu
