// The experts layer, backward. One product and its epilogue turn dout and h into everything that the others need:
//
//   dgrad of down    dout x down -> dh, weight * act(h), and the routing weights' gradient
//   wgrad of down    dout^T x (weight * act(h))
//   dgrad of gate_up dh x gate_up -> dx
//   wgrad of gate_up dh^T x x
#pragma once

#include "ops/fields.h"
#include "ops/layer/layer.h"

namespace moefuse::ops {

// Something for each leaf of the layer. python/moefuse/_layer/arguments.py has the same order.
template <class T>
struct Leaves {
  T x, expert_weights, gate_up, up, down, gate_up_bias, down_bias;
  T gate_up_lora_a, gate_up_lora_b, down_lora_a, down_lora_b;

  template <class Visit>
  void fields(const char* prefix, Visit&& visit) {
    visit(prefix, "x", x);
    visit(prefix, "expert_weights", expert_weights);
    visit(prefix, "gate_up", gate_up);
    visit(prefix, "up", up);
    visit(prefix, "down", down);
    visit(prefix, "gate_up_bias", gate_up_bias);
    visit(prefix, "down_bias", down_bias);
    visit(prefix, "gate_up_lora_a", gate_up_lora_a);
    visit(prefix, "gate_up_lora_b", gate_up_lora_b);
    visit(prefix, "down_lora_a", down_lora_a);
    visit(prefix, "down_lora_b", down_lora_b);
  }
};

struct BackwardArguments {
  LayerArguments layer;
  Tensor grad;
  OptionalTensor h;
  Tensor plan, gate_up_thin, down_thin;  // from forward, like h
  Leaves<bool> wanted;

  // Compilers prefer an operator that writes to none of its arguments, so only `_experts_backward_into` has these.
  // A gradient is added to its buffer and comes back empty. A 16-bit buffer may be left to the caller instead.
  WrittenTensor gate_up_main_grad, up_main_grad, down_main_grad;
  WrittenTensor spent_h;  // in place of `h`, if dh may overwrite it
  // Where dh is left for a later call. That one has neither h, and starts from dh: it gives no gradients of down.
  WrittenTensor dh;

  template <class Visit>
  void fields(Visit&& visit) {
    layer.fields(visit);
    visit("", "grad", grad);
    visit("", "h", h);
    visit("", "plan", plan);
    visit("", "gate_up_thin", gate_up_thin);
    visit("", "down_thin", down_thin);
    wanted.fields("for_", visit);
  }
};

// For checked arguments. A gradient that is not wanted is absent.
Leaves<OptionalTensor> differentiate(const Layer& layer, const BackwardArguments& arguments);

}  // namespace moefuse::ops
