#include "ops/layer/few_tokens.h"

#include "common/overrides.h"
#include "cuda/few_tokens/layer.h"

namespace moefuse::ops {

using cuda::FewTokens;

bool has_few_tokens(const Layer& layer) {
  const auto is_plain = [](const Projection& projection) {
    return projection.w.is_float() && !projection.up && !projection.lora.a && !is_transposed(*projection.w.data) &&
           projection.inputs > 0 && projection.inputs % FewTokens::kStrip == 0;
  };
  return !layer.x.is_cpu() && size_of(dtype_of(layer.type)) == 2 && overrides().slabs == 0 &&
         layer.tokens <= FewTokens::kMostTokens && within(layer.slots() - 1, FewTokens::kMostSlots) &&
         layer.experts > 0 && !layer.scale_inputs && !layer.fp8 && is_plain(layer.gate_up) && is_plain(layer.down);
}

void run_few_tokens(Device& device, const Layer& layer, const Sort& sort, const Combine& combine) {
  const ScalarType type = layer.type;
  const Tensor x = as_rows(layer.x, type), act = empty(x, {layer.slots(), layer.hidden.units}, type);
  const Tensor gate_up = as_matrices(*layer.gate_up.w.data, type), down = as_matrices(*layer.down.w.data, type);
  const OptionalTensor up_bias = as_dense(layer.gate_up.bias, type), down_bias = as_dense(layer.down.bias, type);
  device.run_on_gpu(
      FewTokens{dtype_of(type),
                sort,
                layer.hidden,
                {keeping_rows(x), keeping_rows(gate_up), layer.width, layer.hidden.width(), data_of(up_bias)},
                {keeping_rows(act), keeping_rows(down), layer.hidden.units, layer.width, data_of(down_bias)},
                act.data_ptr(),
                combine});
}

}  // namespace moefuse::ops
