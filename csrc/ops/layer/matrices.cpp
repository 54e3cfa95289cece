#include "ops/layer/matrices.h"

namespace moefuse::ops {
namespace {

constexpr int kBlockColumnsMultiple = 16;

struct Blocks {
  int64_t parts, rows, columns;

  explicit Blocks(int64_t format) : parts(format >> 4 & 15), rows(format >> 8 & 0xffffff), columns(format >> 32) {}
};

ScalarType type_of(const OptionalTensor& tensor) { return tensor->scalar_type(); }

ScaleType scale_type_of(ScalarType type) {
  switch (type) {
    case ScalarType::Byte: return kE8m0Scales;
    case ScalarType::Float8_e4m3fn: return kE4m3Scales;
    case ScalarType::BFloat16: return kBFloat16Scales;
    case ScalarType::Half: return kFloat16Scales;
    case ScalarType::Float: return kFloat32Scales;
    default: fail("scales must be uint8, float8_e4m3fn, bfloat16, float16 or float32, but are ", describe(type));
  }
}

}  // namespace

Sizes Matrices::shape(const char* name, const char* axes, int64_t usual_inputs) const {
  MOEFUSE_REQUIRE(data, name, " must be a tensor, but is None");
  MOEFUSE_REQUIRE(element() <= Element::kInt4Panels && is_float() != scale.has_value(), name, " has the format ",
                  format, ", which is unknown or does not go with its scales");
  if (is_panels()) {
    Argument(name, *scale).has_rank(3, "[E, G, out] in its scales");
    return {scale->size(0), scale->size(2), usual_inputs};
  }
  Argument(name, *data).has_rank(3, axes);
  return {data->size(0), data->size(1), data->size(2) * (is_float() ? 1 : 8 / bits_of(element()))};
}

void Matrices::settle_codes(const char* name, const Argument& anchor) {
  if (is_panels()) return;  // `QuantizedArgument` checks those.
  const Sizes sizes = shape(name, "[E, out, in]", 0);
  const Blocks blocks(format);
  Argument(name, *data).has_type(ScalarType::Byte, " as codes").is_with(anchor);
  MOEFUSE_REQUIRE((blocks.parts == 1 || blocks.parts == 2) && sizes[1] % blocks.parts == 0 && blocks.rows > 0 &&
                      blocks.columns > 0 && (blocks.columns % kBlockColumnsMultiple == 0 || blocks.columns >= sizes[2]),
                  name, " of shape ", describe(sizes), " cannot have ", blocks.parts, " parts with blocks of ",
                  blocks.rows, " x ", blocks.columns);
  const Sizes grid = {sizes[0], blocks.parts * ceil_div(sizes[1] / blocks.parts, blocks.rows),
                      ceil_div(sizes[2], blocks.columns)};
  scale_type_of(type_of(scale));
  Argument(name, *scale).has_shape(grid, "[E, blocks down, blocks across] in its scales").is_with(anchor);
  if (zero) {
    MOEFUSE_REQUIRE(element() == Element::kInt8 || element() == Element::kInt4, name,
                    " has zero points, but no integers");
    Argument(name, *zero)
        .has_type(ScalarType::Byte, " in its zero points")
        .has_shape(grid, "[E, blocks down, blocks across] in its zero points")
        .is_with(anchor);
  }
  if (outer) {
    Argument(name, *outer)
        .has_type(ScalarType::Float, " in its outer scales")
        .has_shape({sizes[0], blocks.parts}, "[E, parts] in its outer scales")
        .is_with(anchor);
  }
  for (OptionalTensor* tensor : {&data, &scale, &zero, &outer}) *tensor = as_dense(*tensor);
}

PackedMatrices Matrices::packed() const {
  const Blocks blocks(format);
  PackedMatrices w{};
  w.element = element();
  w.bits = bits_of(w.element);
  w.groups = data->size(0), w.rows = data->size(1), w.line_bytes = data->size(2),
  w.columns = w.line_bytes * (8 / w.bits);
  w.codes = static_cast<const uint8_t*>(data->data_ptr());
  w.codebook = Codebook::of(w.element);
  w.parts = blocks.parts, w.part_rows = w.rows / w.parts;
  w.block_rows = blocks.rows, w.block_columns = blocks.columns;
  w.blocks_down = scale->size(1) / w.parts, w.blocks_across = scale->size(2);
  w.scale_type = scale_type_of(type_of(scale));
  w.scales = scale->data_ptr();
  w.zeros = static_cast<const uint8_t*>(data_of(zero));
  w.outer = static_cast<const float*>(data_of(outer));
  w.usual_zero = w.element == Element::kInt8 ? 128 : w.element == Element::kInt4 ? 8 : 0;
  w.is_mxfp4 = w.element == Element::kE2m1 && w.block_columns == 32 && w.scale_type.least && !w.outer;
  return w;
}

}  // namespace moefuse::ops
