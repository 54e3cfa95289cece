#include "ops/layer/backward.h"

#include "ops/layer/low_rank.h"
#include "ops/layer/project.h"
#include "ops/layer/wgrad.h"

namespace moefuse::ops {
namespace {

class Backward {
 public:
  Backward(Device& device, const Layer& layer, const BackwardArguments& arguments)
      : layer_(layer),
        arguments_(arguments),
        wanted_(arguments.wanted),
        rows_(device, layer, arguments.plan),
        weights_(rows_.weights()),
        panels_(rows_) {}

  // The order frees each large scratch before the next large gradient is allocated.
  Leaves<OptionalTensor> run() {
    OptionalTensor dh = arguments_.h || arguments_.spent_h ? through_down() : OptionalTensor(arguments_.dh);
    if (dh) through_gate_up({*std::move(dh)});
    return gradients_;
  }

 private:
  // Returns dh, if any gradient needs it.
  OptionalTensor through_down() {
    const Projection& down = layer_.down;
    const Hidden& hidden = layer_.hidden;
    const Input dout = rows_.of_tokens(arguments_.grad);
    Tensor weights = layer_.scale_inputs ? rows_.ones() : weights_;
    if (wanted_.down_bias) gradients_.down_bias = sum_groups(*down.bias, dout, weights);

    const Tensor h = as_dense(arguments_.h ? *arguments_.h : *arguments_.spent_h);
    OptionalTensor dh, weighted_act, slab_sums, powers;
    if (wanted_.x || wanted_.gate_up || wanted_.up || wanted_.gate_up_bias || wanted_.gate_up_lora_a ||
        wanted_.gate_up_lora_b || (wanted_.expert_weights && layer_.scale_inputs))
      dh = arguments_.dh ? *arguments_.dh : arguments_.h ? rows_.empty(hidden.width()) : h;
    if (wanted_.down || wanted_.down_lora_a) weighted_act = rows_.empty(hidden.units);
    if (wanted_.expert_weights && !layer_.scale_inputs)
      slab_sums = empty(layer_.x, {ceil_div(hidden.units, kSlab), layer_.rows()}, real_type(layer_.type));
    if (!dh && !weighted_act && !slab_sums && !wanted_.down_lora_b) return dh;

    if (layer_.type == ScalarType::Half && layer_.expert_weights && !layer_.scale_inputs) {
      weights = rows_.weights();
      powers = empty(layer_.x, {layer_.rows()}, ScalarType::Float);
    }
    Input dy = powers                                       ? rows_.sorted(dout, weights, powers)
               : rows_.is_worth_sorting(dout, hidden.units) ? rows_.sorted(dout)
                                                            : dout;
    const auto [thin, b_grad] =
        ThinProducts::of_b(rows_, dy, down.lora)
            .run(dh || weighted_act || slab_sums, given_if(wanted_.down_lora_b, arguments_.down_thin), weights);
    gradients_.down_lora_b = b_grad;
    if (thin) {
      project(rows_, dy, *thin, down, Pass::kBackward, Rest::kSkipped,
              ActivateGrad{hidden, layer_.rows(), h.data_ptr(), weights.data_ptr(), data_of(dh), data_of(weighted_act),
                           data_of(slab_sums)},
              nullptr);
      if (wanted_.down_lora_a)
        gradients_.down_lora_a = ThinProducts::of_a(rows_, {*weighted_act}, down.lora).gradient(*thin);
    }
    if (slab_sums)
      routing_grad(std::exchange(slab_sums, std::nullopt), powers, dout.values, as_dense(down.bias, layer_.type),
                   false);
    if (wanted_.down) {
      Input act = {*weighted_act};
      const Wgrad wgrad(rows_, dy, act.values, panels_.cast_for_wgrad(dy, act));
      gradients_.down = wgrad.into(*down.w.data, arguments_.down_main_grad, false);
    }
    return dh;
  }

  void through_gate_up(Input dh) {
    const Projection& gate_up = layer_.gate_up;
    const bool for_inputs = wanted_.x || (wanted_.expert_weights && layer_.scale_inputs);
    const bool for_weights = wanted_.gate_up || wanted_.up;
    const Input tokens = rows_.of_tokens(layer_.x);
    Input x = layer_.scale_inputs && (for_weights || wanted_.gate_up_lora_a) ? rows_.sorted(tokens, weights_) : tokens;
    // In FP8, one pass over dh casts it for both of its products.
    const int dgrad_parts = layer_.fp8 && for_inputs ? Fp8Weights::parts_of(gate_up) : 0;
    std::optional<Fp8Wgrad> fp8 = for_weights ? panels_.cast_for_wgrad(x, dh, dgrad_parts) : std::nullopt;
    if (dgrad_parts && !dh.fp8) panels_.cast_for_dgrad(dh, dgrad_parts);

    const auto [thin, b_grad] =
        ThinProducts::of_b(rows_, dh, gate_up.lora)
            .run(for_inputs || wanted_.gate_up_lora_a, given_if(wanted_.gate_up_lora_b, arguments_.gate_up_thin));
    gradients_.gate_up_lora_b = b_grad;
    if (for_inputs) input_grads(dh, *thin, tokens.values);
    if (wanted_.gate_up_lora_a) gradients_.gate_up_lora_a = ThinProducts::of_a(rows_, x, gate_up.lora).gradient(*thin);
    dh.fp8.reset();
    if (wanted_.gate_up_bias) gradients_.gate_up_bias = sum_groups(*gate_up.bias, dh, std::nullopt);
    if (!for_weights) return;

    if (rows_.by_torch && x.gather.index) x = rows_.sorted(x);
    const Wgrad wgrad(rows_, x, dh.values, std::move(fp8));
    const int columns = gate_up.up ? dh.width() / 2 : dh.width();
    if (wanted_.gate_up)
      gradients_.gate_up = wgrad.into(*gate_up.w.data, arguments_.gate_up_main_grad, true, 0, columns);
    if (wanted_.up) gradients_.up = wgrad.into(*gate_up.up.data, arguments_.up_main_grad, true, columns, columns);
  }

  // The gradient of x and, if they scale it, of the routing weights.
  void input_grads(Input& dh, const Tensor& thin, const Tensor& x) {
    Tensor d_rows = rows_.empty(layer_.width);
    project(rows_, dh, thin, layer_.gate_up, Pass::kBackward, layer_.offs ? Rest::kZeros : Rest::kSkipped,
            Store{DenseResult::of_rows(floats(d_rows), layer_.width)}, &d_rows);
    if (wanted_.expert_weights && layer_.scale_inputs) routing_grad({}, {}, x, d_rows, true);
    if (!wanted_.x) return;
    if (layer_.offs) {
      const Tensor dx = layer_.scale_inputs ? rows_.sorted({d_rows}, weights_).values : d_rows;
      gradients_.x = as_dense(dx, layer_.x.scalar_type());
    } else {
      const OptionalTensor weights = layer_.scale_inputs ? as_dense(layer_.expert_weights) : std::nullopt;
      gradients_.x = empty_like(layer_.x);
      rows_.device.run(Combine{*rows_.plan, layer_.width, floats(d_rows), floats(gradients_.x), floats(weights)});
    }
  }

  // The arguments are those of `WeightGrad`.
  void routing_grad(const OptionalTensor& slab_sums, const OptionalTensor& powers, const Tensor& tokens,
                    const OptionalTensor& partners, bool partners_by_row) {
    gradients_.expert_weights = empty_like(*layer_.expert_weights);
    rows_.device.run(WeightGrad{rows_.order, slab_sums ? static_cast<int>(slab_sums->size(0)) : 0, data_of(slab_sums),
                                static_cast<const float*>(data_of(powers)), layer_.width, floats(tokens),
                                tokens.stride(0), floats(partners), partners_by_row,
                                floats(gradients_.expert_weights)});
  }

  static OptionalTensor given_if(bool wanted, const Tensor& tensor) {
    return wanted ? OptionalTensor(tensor) : std::nullopt;
  }

  Tensor sum_groups(const Tensor& bias, const Input& input, const OptionalTensor& weights) {
    const Tensor out = empty_like(bias);
    rows_.device.run(GroupSum{layer_.experts, layer_.rows(), input.width(), rows_.order.ends, floats(input.values),
                              input.values.stride(0), floats(out), input.gather, data_of(weights)});
    return out;
  }

  static Tensor empty_like(const Tensor& leaf) { return empty(leaf, sizes_of(leaf), leaf.scalar_type()); }

  const Layer& layer_;
  const BackwardArguments& arguments_;
  const Leaves<bool>& wanted_;
  const Rows rows_;
  const Tensor weights_;
  Fp8Panels panels_;
  Leaves<OptionalTensor> gradients_;
};

}  // namespace

Leaves<OptionalTensor> differentiate(const Layer& layer, const BackwardArguments& arguments) {
  Device device(layer.x);
  return Backward(device, layer, arguments).run();
}

}  // namespace moefuse::ops
