#include "ops/layer/few_tokens.h"

#include "common/overrides.h"
#include "cuda/few_tokens/layer.h"

namespace moefuse::ops {

using cuda::FewTokens;

bool has_few_tokens(const Layer& layer, bool in_order) {
  // Codes are decoded again for each slot, which pays only while few slots share an expert.
  const bool decodes =
      !in_order && overrides().decoder < 0 && (layer.tokens == 1 || 2 * layer.slots() <= layer.experts);
  const auto suits = [&](const Projection& projection) {
    const Matrices& w = projection.w;
    if (projection.up || projection.lora.a || projection.inputs == 0 || projection.inputs % FewTokens::kStrip != 0)
      return false;
    return w.is_float() ? !is_transposed(*w.data)
                        : decodes && !w.is_panels() && !w.zero && w.packed().comes_in_chunks();
  };
  return !layer.x.is_cpu() && size_of(dtype_of(layer.type)) == 2 && overrides().slabs == 0 &&
         layer.tokens <= FewTokens::kMostTokens && within(layer.slots() - 1, FewTokens::kMostSlots) &&
         layer.experts > 0 && !layer.scale_inputs && !layer.fp8 &&
         layer.gate_up.w.is_float() == layer.down.w.is_float() && suits(layer.gate_up) && suits(layer.down);
}

void run_few_tokens(Device& device, const Layer& layer, const Sort& sort, const Combine& combine) {
  const ScalarType type = layer.type;
  const Tensor x = as_rows(layer.x, type), act = empty(x, {layer.slots(), layer.hidden.units}, type);
  std::vector<OptionalTensor> copies;
  const auto operands = [&](const Tensor& inputs, const Projection& projection) {
    FewTokens::Projection result = {keeping_rows(inputs),
                                    {},
                                    projection.inputs,
                                    projection.outputs,
                                    data_of(copies.emplace_back(as_dense(projection.bias, type)))};
    if (projection.w.is_float()) {
      result.weights = keeping_rows(*copies.emplace_back(as_matrices(*projection.w.data, type)));
    } else {
      result.codes = projection.w.packed().centred(), result.column_shift = result.codes.column_shift();
    }
    return result;
  };
  device.run_on_gpu(FewTokens{dtype_of(type), sort, layer.hidden, operands(x, layer.gate_up), operands(act, layer.down),
                              act.data_ptr(), combine});
}

}  // namespace moefuse::ops
