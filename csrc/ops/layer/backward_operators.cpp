// The two operators of the layer's backward, and their checks.
#include "ops/layer/backward.h"
#include "ops/layer/wgrad.h"
#include "ops/library.h"
#include "ops/overlap.h"

namespace moefuse::ops {
namespace {

struct WritingArguments : BackwardArguments {
  template <class Visit>
  void fields(Visit&& visit) {
    BackwardArguments::fields(visit);
    visit("", "gate_up_main_grad", gate_up_main_grad);
    visit("", "up_main_grad", up_main_grad);
    visit("", "down_main_grad", down_main_grad);
    visit("", "spent_h", spent_h);
    visit("", "dh", dh);
  }
};

void check_kept(const Layer& layer, const BackwardArguments& arguments) {
  const Argument anchor("x", layer.x);
  const auto check = [&](const char* name, const Tensor& tensor, int width) {
    Argument(name, tensor).has_type(layer.type, "").has_shape({layer.rows(), width}, "[rows, width]").is_with(anchor);
  };
  Argument("grad", arguments.grad).is_float().has_shape(sizes_of(layer.x), "[..., H], like x").is_with(anchor);
  Argument("plan", arguments.plan)
      .has_type(ScalarType::Int, "")
      .has_shape({layer.plan_size()}, "[E + 3 T k]")
      .is_with(anchor);
  MOEFUSE_REQUIRE(arguments.h || arguments.spent_h || arguments.dh, "h must be a tensor, but is None");
  if (arguments.h || arguments.spent_h)
    check("h", arguments.h ? *arguments.h : *arguments.spent_h, layer.hidden.width());
  if (arguments.dh) check("dh", *arguments.dh, layer.hidden.width());
  MOEFUSE_REQUIRE(!arguments.dh || is_dense(*arguments.dh), "dh must be contiguous, and start on 16 bytes");
  check("gate_up_thin", arguments.gate_up_thin, layer.gate_up.lora.rank());
  check("down_thin", arguments.down_thin, layer.down.lora.rank());
}

void check_wanted(const Layer& layer, const Leaves<bool>& wanted) {
  const Projection &first = layer.gate_up, &second = layer.down;
  const auto is_float = [](const Matrices& matrices) { return matrices && matrices.is_float(); };
  MOEFUSE_REQUIRE(wanted.expert_weights <= layer.expert_weights.has_value() && wanted.gate_up <= is_float(first.w) &&
                      wanted.up <= is_float(first.up) && wanted.down <= is_float(second.w) &&
                      wanted.gate_up_bias <= first.bias.has_value() && wanted.down_bias <= second.bias.has_value() &&
                      (wanted.gate_up_lora_a || wanted.gate_up_lora_b) <= first.lora.a.has_value() &&
                      (wanted.down_lora_a || wanted.down_lora_b) <= second.lora.a.has_value(),
                  "backward was asked for the gradient of an argument that is None or quantised");
}

void check_main_grads(const Layer& layer, const BackwardArguments& arguments) {
  const auto &gate_up = arguments.gate_up_main_grad, &up = arguments.up_main_grad, &down = arguments.down_main_grad;
  MOEFUSE_REQUIRE(!up || layer.gate_up.up, "up.main_grad is given, but up is None");
  if (gate_up) check_main_grad("gate_up.main_grad", *gate_up, *layer.gate_up.w.data, layer.type);
  if (up) check_main_grad("up.main_grad", *up, *layer.gate_up.up.data, layer.type);
  if (down) check_main_grad("down.main_grad", *down, *layer.down.w.data, layer.type);
  if (gate_up) check_apart("gate_up.main_grad", *gate_up, "down.main_grad", down);
  if (up) check_apart("up.main_grad", *up, "down.main_grad", down);
}

// A gradient that is not wanted comes back as None or, for compilers, with no elements.
template <class Result>
std::vector<Result> gradients_of(BackwardArguments& arguments) {
  const Layer layer(std::move(arguments.layer));
  check_kept(layer, arguments);
  check_wanted(layer, arguments.wanted);
  check_main_grads(layer, arguments);
  std::vector<Result> results;
  differentiate(layer, arguments).fields("", [&](const char*, const char*, const OptionalTensor& gradient) {
    if constexpr (std::is_same_v<Result, OptionalTensor>)
      results.push_back(gradient);
    else
      results.push_back(gradient ? *gradient : empty(layer.x, {0}, layer.type));
  });
  return results;
}

std::string results_of(const std::string& type) {
  std::string results;
  Leaves<bool>().fields("d_", [&](const char* prefix, const char* name, bool) {
    results += (results.empty() ? " -> (" : ", ") + type + " " + prefix + name;
  });
  return results + ")";
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(("_experts_backward" + schema_of<BackwardArguments>() + results_of("Tensor")).c_str());
  library.def(("_experts_backward_into" + schema_of<WritingArguments>() + results_of("Tensor?")).c_str());
}

MOEFUSE_KERNELS(library) {
  library.impl("_experts_backward", boxed<BackwardArguments, gradients_of<Tensor>>);
  library.impl("_experts_backward_into", boxed<WritingArguments, gradients_of<OptionalTensor>>);
}

}  // namespace moefuse::ops
