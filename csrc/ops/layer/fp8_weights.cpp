// The casts of weights, and the operator by which `fp8.cached_weights` keeps them.
#include "ops/fields.h"
#include "ops/layer/fp8.h"
#include "ops/library.h"

namespace moefuse::ops {
namespace {

constexpr int64_t kCastBytes = int64_t{1} << 30;

// Whether the stored codes and scales will do. A slab of columns must not straddle two blocks.
bool is_stored_in_blocks(const Projection& projection) {
  if (projection.up || projection.w.element() != Element::kE4m3) return false;
  const PackedMatrices w = projection.w.packed();
  return w.block_rows == kFp8Block && w.block_columns == kFp8Block && !w.outer && w.scale_type.bytes > 1 &&
         (projection.halves == (w.parts == 2) || w.rows / 2 % kSlab == 0);
}

// The kernels read eight values at a time.
Tensor in_whole_chunks(const Tensor& matrices) {
  const Tensor own = as_matrices(matrices, matrices.scalar_type());
  const int64_t strides = own.stride(0) | own.stride(is_transposed(own) ? 2 : 1);
  return strides % 8 == 0 && reinterpret_cast<uintptr_t>(own.data_ptr()) % 16 == 0 ? own : as_dense(own);
}

}  // namespace

int Fp8Weights::parts_of(const Projection& projection) {
  return is_stored_in_blocks(projection) ? projection.w.packed().parts : 1 + projection.halves;
}

Fp8Weights::Fp8Weights(const Rows& rows, const Projection& projection, Pass pass)
    : rows_(rows),
      projection_(projection),
      pass_(pass),
      parts_(parts_of(projection)),
      part_rows_(projection.outputs / parts_),
      is_stored_(is_stored_in_blocks(projection)) {
  const Tensor& x = rows.layer.x;
  const int experts = rows.order.experts;
  if (is_stored_) scales_ = as_dense(*projection.w.scale, ScalarType::Float);
  if (projection.cast && projection.cast_scale) {
    const Argument anchor("x", x);
    Argument("cast", *projection.cast)
        .has_type(ScalarType::Byte, "")
        .has_shape(codes_shape(experts), "[E, N, K]")
        .is_with(anchor);
    Argument("cast_scale", *projection.cast_scale)
        .has_type(ScalarType::Float, "")
        .has_shape(scales_shape(experts), "[E, blocks down, blocks across]")
        .is_with(anchor);
    codes_ = as_dense(projection.cast), scales_ = as_dense(projection.cast_scale);
  } else if (is_stored_ && pass == Pass::kForward) {
    codes_ = projection.w.data;
  }
  is_ready_ = codes_.has_value();
  if (is_ready_) {
    windows_ = {{0, experts}};
  } else if (is_stored_ || projection.w.is_float()) {
    windows_ = windows_within(kCastBytes, experts, int64_t{projection.outputs} * projection.inputs);
  } else {
    windows_ = decoded_.emplace(rows, projection).windows();
  }
}

Sizes Fp8Weights::codes_shape(int experts) const {
  if (pass_ == Pass::kForward) return {experts, projection_.outputs, projection_.inputs};
  return {experts, projection_.inputs, int64_t{parts_} * round_up(part_rows_, kFp8Block)};
}

Sizes Fp8Weights::scales_shape(int experts) const {
  return {experts, int64_t{parts_} * ceil_div(part_rows_, kFp8Block), ceil_div(projection_.inputs, kFp8Block)};
}

// The codes start at the window's first expert, while the scales are those of all.
void Fp8Weights::cast(Window window) {
  const Tensor& x = rows_.layer.x;
  if (!codes_) codes_ = empty(x, codes_shape(window.count), ScalarType::Byte);
  if (!scales_) scales_ = empty(x, scales_shape(rows_.order.experts), ScalarType::Float);
  const bool forward = pass_ == Pass::kForward;
  const int padded_rows = round_up(part_rows_, kFp8Block), across = scales_->size(2);
  const Tensor joined = decoded_ ? decoded_->decode(window) : *projection_.w.data;

  for (int part = 0; part < parts_; ++part) {
    const bool is_apart = part == 1 && projection_.up && !decoded_;
    Tensor source = is_apart ? *projection_.up.data : joined;
    if (!is_stored_) source = in_whole_chunks(source);
    const int size = is_stored_ ? 1 : size_of(dtype_of(source.scalar_type()));
    const int64_t start = (decoded_ ? 0 : window.first * source.stride(0)) +
                          (is_apart ? 0 : int64_t{part} * part_rows_ * source.stride(1));
    const bool by_columns = is_transposed(source);

    CastMatrices step{};
    step.groups = window.count;
    step.lines = by_columns ? projection_.inputs : part_rows_,
    step.length = by_columns ? part_rows_ : projection_.inputs;
    step.source = {advance<char>(source.data_ptr(), start * size),
                   is_stored_ ? DType::kFloat32 : dtype_of(source.scalar_type())};
    step.is_cast = is_stored_;
    step.group_stride = source.stride(0), step.line_stride = source.stride(by_columns ? 2 : 1);
    step.flips = by_columns == forward;
    step.codes = advance<uint8_t>(codes_->data_ptr(), part * (forward ? part_rows_ * codes_->stride(1) : padded_rows));
    step.codes_group_stride = codes_->stride(0), step.codes_line_stride = codes_->stride(1);
    step.codes_length = forward ? projection_.inputs : padded_rows;
    step.scales = advance<float>(scales_->data_ptr(),
                                 window.first * scales_->stride(0) + int64_t{part} * padded_rows / kFp8Block * across);
    step.scales_group_stride = scales_->stride(0);
    step.scales_line_stride = by_columns ? 1 : across, step.scales_length_stride = by_columns ? across : 1;
    rows_.device.run(step);
  }
}

Fp8Product Fp8Weights::product(const Product& product, const Fp8Rows& a, Window window) {
  if (!is_ready_) cast(window);
  const auto in_pairs = [](Operand bytes) {
    return Operand{bytes.data, bytes.group_stride / 2, bytes.outer_stride / 2, 1};
  };
  Product pairs = product;
  pairs.depth = a.codes.size(1) / 2;
  pairs.a = in_pairs(keeping_rows(a.codes));
  pairs.b = from_window(in_pairs(keeping_rows(*codes_)), window, 2);

  const int across = scales_->size(2);
  const bool forward = pass_ == Pass::kForward;
  return {pairs,
          {static_cast<const float*>(a.scales.data_ptr()), a.by_blocks ? a.scales.stride(0) : 0},
          {static_cast<const float*>(scales_->data_ptr()), scales_->stride(0), forward ? across : 1,
           forward ? 1 : across, forward ? part_rows_ : projection_.inputs}};
}

std::vector<Tensor> Fp8Weights::cast_whole(const Rows& rows, const Projection& projection, Pass pass) {
  MOEFUSE_REQUIRE(projection.w.is_float() && !projection.cast, "only float weights are cast ahead");
  Fp8Weights weights(rows, projection, pass);
  weights.cast({0, rows.order.experts});
  return {*weights.codes_, *weights.scales_};
}

namespace {

struct CastArguments {
  LayerArguments layer;
  bool of_down, for_backward;

  template <class Visit>
  void fields(Visit&& visit) {
    layer.fields(visit);
    visit("", "of_down", of_down);
    visit("", "for_backward", for_backward);
  }
};

std::vector<Tensor> cast_weights(CastArguments& arguments) {
  arguments.layer.fp8 = true;
  const Layer layer(std::move(arguments.layer));
  Device device(layer.x);
  const Rows rows(device, layer, empty(layer.x, {layer.plan_size()}, ScalarType::Int));
  return Fp8Weights::cast_whole(rows, arguments.of_down ? layer.down : layer.gate_up,
                                arguments.for_backward ? Pass::kBackward : Pass::kForward);
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(("_cast_weights" + schema_of<CastArguments>() + " -> (Tensor codes, Tensor scales)").c_str());
}

MOEFUSE_KERNELS(library) { library.impl("_cast_weights", boxed<CastArguments, cast_weights>); }

}  // namespace moefuse::ops
