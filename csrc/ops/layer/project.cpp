#include "ops/layer/project.h"

#include "ops/layer/decoded.h"
#include "ops/layer/fp8.h"
#include "ops/layer/torch_products.h"
#include "ops/products/quantized_weights.h"

namespace moefuse::ops {
namespace {

Operand operand_for(Pass pass, const Tensor& matrices) {
  return pass == Pass::kForward ? keeping_rows(matrices) : keeping_columns(matrices);
}

// One call of `project`, with a method for each way to run it.
class Call {
 public:
  Call(const Rows& rows, Input& input, const Tensor& thin, const Projection& projection, Pass pass, Rest rest,
       const AnyEpilogue& epilogue)
      : rows_(rows),
        input_(input),
        thin_(thin),
        projection_(projection),
        pass_(pass),
        epilogue_(epilogue),
        type_(rows.layer.type),
        bias_(pass == Pass::kForward ? as_dense(projection.bias, type_) : std::nullopt),
        product_(rows.times(input, {}, projection.columns(pass))) {
    product_.columns.halves = pass == Pass::kForward && projection.halves;
    product_.bias = data_of(bias_);
    product_.zero_rest = rest == Rest::kZeros || rows.order.rowless > 0;  // Then too many slots must give NaN.
  }

  void on_floats() {
    Tensor w = as_matrices(*projection_.w.data, type_);
    OptionalTensor up;
    if (projection_.up) {
      up = as_matrices(*projection_.up.data, type_, is_transposed(w));
      // One loader reads both, so they must lie alike.
      if (!have_same_strides(w, *up)) w = as_dense(w), up = as_dense(*up);
    }
    product_.b = operand_for(pass_, w);
    add_adapter(is_transposed(w));
    if (up && pass_ == Pass::kForward) product_.b_up = up->data_ptr();
    if (up && pass_ == Pass::kBackward) {  // The up half is more depth.
      product_.depth /= 2;
      Operand right_half = product_.a;
      right_half.data = advance<const char>(right_half.data, int64_t{product_.depth} * size_of(product_.dtype));
      product_.extensions[1] = product_.extensions[0];
      product_.extensions[0] = {product_.depth, right_half, operand_for(pass_, *up)};
    }
    product_.forecast = rows_.forecast;
    product_.ends_settled = rows_.ends_settled && !projection_.lora.a;
    rows_.device.run(product_, epilogue_);
  }

  // The epilogue becomes a pass of its own, unless PyTorch's result is all that it would store.
  void by_torch(Tensor* stored) {
    const bool is_whole = stored && !projection_.up && !projection_.lora.a && !bias_;
    if (is_whole) *stored = thin_;  // This frees its memory for the result that takes its place.
    SummedProduct summed = {product_};
    std::vector<Tensor> terms;
    const auto add = [&](const Tensor& left, const Tensor& matrices, int first) {
      const Tensor w = as_matrices(matrices, type_);
      const Tensor term = torch_product(rows_, left, pass_ == Pass::kForward ? swap_last_axes(w) : w);
      summed.terms[terms.size()] = {term.data_ptr(), first, static_cast<int>(term.size(1))};
      terms.push_back(term);
    };
    {
      const Tensor a = input_.gather.index ? rows_.sorted(input_).values : input_.values;
      const bool splits_depth = projection_.up && pass_ == Pass::kBackward;
      const int half = projection_.outputs / 2;
      add(splits_depth ? columns_of(a, 0, half) : a, *projection_.w.data, 0);
      if (projection_.up)
        add(splits_depth ? columns_of(a, half, half) : a, *projection_.up.data, splits_depth ? 0 : half);
    }
    const Adapter& lora = projection_.lora;
    if (lora.rank() > 0) add(thin_, pass_ == Pass::kForward ? *lora.b : *lora.a, 0);
    if (!is_whole) return rows_.device.run(summed, epilogue_);

    *stored = terms[0];
    if (product_.zero_rest) rows_.device.run(FillGaps{product_, stored->data_ptr()});
    if (const Activate* activate = std::get_if<Activate>(&epilogue_))
      rows_.device.run(summed, AnyEpilogue(Activate{activate->hidden, nullptr, activate->act}));
  }

  // Returns false if no kernel decodes these weights, or if scratch would be faster.
  bool on_codes() {
    if (projection_.up) return false;
    add_adapter(false);
    product_.ends_settled = rows_.ends_settled && !projection_.lora.a;
    const PackedProduct packed = {product_, projection_.w.packed(), pass_ == Pass::kBackward, rows_.in_order};
    return rows_.device.try_run(packed, epilogue_);
  }

  void on_scratch() {
    add_adapter(false);
    DecodedWeights scratch(rows_, projection_);
    for (const Window window : scratch.windows()) {
      product_.b = from_window(operand_for(pass_, scratch.decode(window)), window, size_of(product_.dtype));
      product_.window = reaching_rest(window);
      product_.ends_settled = false;
      rows_.device.run(product_, epilogue_);
    }
  }

  void in_fp8() {
    add_adapter(pass_ == Pass::kBackward);  // FP8 operands are K-major.
    const Fp8Rows& a = in_fp8_rows(rows_, input_);
    Fp8Weights weights(rows_, projection_, pass_);
    for (const Window window : weights.windows()) {
      Fp8Product product = weights.product(product_, a, window);
      product.pairs.window = reaching_rest(window);
      rows_.device.run(product, epilogue_);
    }
  }

  // Inference on inputs that are rounded to int8.
  void on_panels() {
    MOEFUSE_REQUIRE(pass_ == Pass::kForward, "activation_bits=8 has no gradient; train with activation_bits=16");
#ifdef MOEFUSE_ACTIVATION
    fail("activation_bits=8 does not work with an activation from moefuse.jit");
#else
    const Matrices& w = projection_.w;
    check_limit("a product of int8 values", "terms", projection_.inputs, kMaxIntegerDepth);
    QuantizedArgument weights({"the weights", "their scales", ""}, *w.data, w.scale, std::nullopt, projection_.inputs,
                              projection_.outputs, {"x", rows_.layer.x});
    MOEFUSE_REQUIRE(w.data->size(0) == rows_.order.experts, "the weights and their scales differ in their experts");
    const auto [integers, scales] = quantize_rows(rows_.device, input_.values);
    const Tensor a = as_rows(integers, ScalarType::Char);
    QuantizedProduct product = weights.product(a, product_.rows, product_.ends, type_);
    product.a_scale = static_cast<const float*>(scales.data_ptr());
    product.gather = product_.gather, product.bias = product_.bias, product.zero_rest = product_.zero_rest;
    const Activate* activate = std::get_if<Activate>(&epilogue_);
    rows_.device.run(product, activate ? QuantizedEpilogue(*activate) : std::get<Store>(epilogue_));
#endif
  }

 private:
  // Its factor passes through the same main loop as the weights, so it takes their storage order.
  void add_adapter(bool transposed) {
    const Adapter& lora = projection_.lora;
    if (lora.rank() == 0 || factor_) return;
    factor_ = as_matrices(pass_ == Pass::kForward ? *lora.b : *lora.a, type_, transposed);
    product_.extensions[0] = {lora.rank(), keeping_rows(thin_), operand_for(pass_, *factor_)};
  }

  Window reaching_rest(Window window) const {
    return {window.first, window.count + (window.first + window.count == rows_.order.experts)};
  }

  const Rows& rows_;
  Input& input_;
  const Tensor& thin_;
  const Projection& projection_;
  const Pass pass_;
  const AnyEpilogue& epilogue_;
  const ScalarType type_;
  const OptionalTensor bias_;
  OptionalTensor factor_;
  Product product_;
};

}  // namespace

void project(const Rows& rows, Input& input, const Tensor& thin, const Projection& projection, Pass pass, Rest rest,
             const AnyEpilogue& epilogue, Tensor* stored) {
  Call call(rows, input, thin, projection, pass, rest, epilogue);
  if (rows.by_torch) return call.by_torch(stored);
  if (rows.layer.fp8) return call.in_fp8();
  if (projection.w.is_float()) return call.on_floats();
  if (projection.w.is_panels()) return call.on_panels();
  if (!call.on_codes()) call.on_scratch();
}

}  // namespace moefuse::ops
