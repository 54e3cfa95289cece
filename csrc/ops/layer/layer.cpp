#include "ops/layer/layer.h"

#include <cmath>
#include <limits>

namespace moefuse::ops {
namespace {

struct NamedActivation {
  const char* name;
  Curve curve;
  bool gated;
  bool oai = false;  // alpha inside the sigmoid, and 1 added to the up value
};

// python/moefuse/_layer/activations.py has the same order.
constexpr NamedActivation kActivations[] = {
#ifdef MOEFUSE_ACTIVATION
    {custom::kName, Curve::kSwish, custom::kGated, true},  // It reads alpha, but neither the curve nor the shift.
#else
    {"swiglu", Curve::kSwish, true},
    {"geglu", Curve::kGelu, true},
    {"geglu_tanh", Curve::kGeluTanh, true},
    {"reglu", Curve::kRelu, true},
    {"swiglu_oai", Curve::kSwish, true, true},
    {"silu", Curve::kSwish, false},
    {"gelu", Curve::kGelu, false},
    {"relu", Curve::kRelu, false},
    {"relu2", Curve::kReluSquared, false},
    {"gelu_tanh", Curve::kGeluTanh, false},
#endif
};

constexpr int kFp8Multiple = 16;

const NamedActivation& find_activation([[maybe_unused]] int64_t number) {
#ifdef MOEFUSE_ACTIVATION
  return kActivations[0];
#else
  MOEFUSE_REQUIRE(within(number, int64_t{std::size(kActivations)}), "there is no activation number ", number);
  return kActivations[number];
#endif
}

Activation<double> with_options(const NamedActivation& named, std::optional<double> any_limit, double alpha) {
  const double limit = any_limit.value_or(std::numeric_limits<double>::infinity());
  MOEFUSE_REQUIRE(limit >= 0, "limit must be None or at least 0, but is ", limit);
  MOEFUSE_REQUIRE(named.gated || !any_limit, "limit needs a gated activation, but activation is '", named.name, "'");
  MOEFUSE_REQUIRE(!named.oai || std::isfinite(alpha), "alpha must be finite, but is ", alpha);
  return {named.curve, named.gated, named.oai ? alpha : 1, named.oai ? 1.0 : 0.0, limit};
}

void check_adapter(const std::string& name, const Projection& projection, int64_t experts, const Argument& x) {
  const Adapter& adapter = projection.lora;
  if (!adapter.a && !adapter.b) return;
  const std::string a_name = name + "_lora_a", b_name = name + "_lora_b";
  MOEFUSE_REQUIRE(adapter.a && adapter.b, a_name, " and ", b_name, " must be given together, but ",
                  adapter.a ? b_name : a_name, " is None");
  const Argument a(a_name.c_str(), *adapter.a), b(b_name.c_str(), *adapter.b);
  a.has_rank(3, "[E, r, in]");
  const int64_t rank = adapter.a->size(1);
  a.has_shape({experts, rank, projection.inputs}, "[E, r, in]");
  b.has_shape({experts, projection.outputs, rank}, "[E, out, r]");
  check_limit(a_name.c_str(), "rows", rank, kMaxRank);
  // Adapters are cast even without autocast, since they are usually kept in float32 over narrower weights.
  a.is_float().is_with(x);
  b.is_float().is_with(x);
}

}  // namespace

void check_slots(const char* name, const Tensor& tensor, const Tensor& x) {
  MOEFUSE_REQUIRE(x.dim() >= 1, "x must have shape [..., H], but has no axes");
  MOEFUSE_REQUIRE(tensor.dim() >= 1, name, " must have shape [..., k], but has no axes");
  Sizes sizes = sizes_of(x);
  sizes.back() = tensor.size(tensor.dim() - 1);
  Argument(name, tensor).has_shape(sizes, "[..., k], with the leading axes of x").is_with({"x", x});
  check_limit(name, "experts per token", sizes.back(), kMaxTopK);
  check_limit(name, "slots", tensor.numel(), kMaxRows);
  check_limit("x", "tokens", count_rows(x), kMaxRows);
}

Layer::Layer(LayerArguments&& arguments) : LayerArguments(std::move(arguments)) {
  const NamedActivation& named = find_activation(activation);
  const Activation<double> function = with_options(named, limit, alpha);
  const Argument anchor("x", x);
  anchor.is_computable();
  check_routing();
  // Autocast leaves float64 alone.
  casts_ = autocast && x.scalar_type() != ScalarType::Double;
  type = casts_ ? *autocast : x.scalar_type();
  MOEFUSE_REQUIRE(!casts_ || (is_float(type) && type != ScalarType::Double), "cannot autocast to ", describe(type));

  MOEFUSE_REQUIRE(!gate_up.up || named.gated, "up needs a gated activation, but activation is '", named.name, "'");
  MOEFUSE_REQUIRE(!gate_up.up || !interleaved, "up holds the up values apart, so interleaved must be False");
  const bool joined = named.gated && !gate_up.up;
  const char* axes = joined ? "[E, 2I, H], with the H of x" : "[E, I, H], with the H of x";
  const int64_t model = x.size(x.dim() - 1);
  const Sizes first = gate_up.w.shape("gate_up", axes, model);
  const int64_t units = joined ? first[1] / 2 : first[1];
  MOEFUSE_REQUIRE(!joined || first[1] % 2 == 0, "gate_up must have shape [E, 2I, H] for activation '", named.name,
                  "', but has ", describe(first));
  check_shape("gate_up", first, {first[0], first[1], model}, axes);
  settle("gate_up", gate_up.w);
  if (gate_up.up) {
    check_shape("up", gate_up.up.shape("up", axes, model), first, "[E, I, H], like the gates");
    settle("up", gate_up.up);
  }
  const Sizes second = down.w.shape("down", "[E, H, I]", units);
  MOEFUSE_REQUIRE(second == Sizes({first[0], model, units}),
                  "down must have shape [E, H, I] = ", describe({first[0], model, units}), " to follow gate_up ",
                  describe(first), " and activation '", named.name, "', but has ", describe(second));
  settle("down", down.w);
  check_limit("gate_up", "experts", first[0], kMaxExperts);
  check_limit("gate_up", "rows", named.gated ? 2 * units : units, kShiftableStride - 1);
  check_limit("x", "columns", model, kShiftableStride - 1);
  if (offs) Argument("offs", *offs).is_index().has_shape({first[0]}, "[E]").is_with(anchor);

  experts = first[0];
  width = model;
  hidden = Hidden::of(function, units, interleaved);
  gate_up.inputs = down.outputs = width;
  gate_up.outputs = hidden.width(), down.inputs = hidden.units;
  gate_up.halves = hidden.gated() && !hidden.interleaved;
  settle("gate_up", gate_up, named.gated ? "[E, 2I]" : "[E, I]");
  settle("down", down, "[E, H]");
  check_combination();
}

void Layer::check_routing() {
  if (offs) {
    Argument("x", x).has_rank(2, "[M, H]");
    check_limit("x", "rows", x.size(0), kMaxRows);
    if (expert_weights)
      Argument("row_weights", *expert_weights).is_float().has_shape({x.size(0)}, "[M]").is_with({"x", x});
  } else {
    MOEFUSE_REQUIRE(expert_weights, "expert_weights must be a tensor, but is None");
    check_slots("expert_weights", *expert_weights, x);
    Argument("expert_weights", *expert_weights).is_float();
  }
  MOEFUSE_REQUIRE(!max_rows || (!offs && *max_rows >= 0),
                  "max_rows must be None or, with expert_ids, at least 0, but is ", max_rows.value_or(0));
  tokens = count_rows(x);
  top_k = offs ? 1 : expert_weights->size(x.dim() - 1);
  scale_inputs &= expert_weights.has_value();
}

void Layer::check_operand(const Argument& argument) const {
  // Quantised weights have no type of their own to keep, and what comes with them follows x as they do.
  if (!gate_up.w.is_float() || !down.w.is_float()) return void(argument.is_float());
  casts_ ? argument.is_castable() : argument.has_type(type, " like x");
}

void Layer::settle(const char* name, Matrices& matrices) const {
  const Argument anchor("x", x);
  matrices.is_float() ? check_operand(Argument(name, *matrices.data).is_with(anchor))
                      : matrices.settle_codes(name, anchor);
}

void Layer::settle(const std::string& name, Projection& projection, const char* bias_axes) const {
  const Argument anchor("x", x);
  if (projection.bias) {
    const std::string bias = name + "_bias";
    check_operand(
        Argument(bias.c_str(), *projection.bias).has_shape({experts, projection.outputs}, bias_axes).is_with(anchor));
  }
  check_adapter(name, projection, experts, anchor);
}

void Layer::check_combination() const {
  const Matrices& up = gate_up.up;
  MOEFUSE_REQUIRE(!up || up.is_float() == gate_up.w.is_float(),
                  "gate_up and up must both be floats or both be quantised");
  if (gate_up.w.is_panels() || up.is_panels() || down.w.is_panels()) {
    MOEFUSE_REQUIRE(!gate_up.halves, "activation_bits=8 needs gates and up values that alternate");
    MOEFUSE_REQUIRE(!gate_up.lora.a && !down.lora.a, "adapters need activation_bits=16, but it is 8");
    MOEFUSE_REQUIRE(!fp8, "precision='fp8' needs activation_bits=16, but it is 8");
    Argument("x", x).is_castable();
  }
  if (fp8) {
    MOEFUSE_REQUIRE(width % kFp8Multiple == 0 && hidden.units % kFp8Multiple == 0 && width > 0 && hidden.units > 0,
                    "precision='fp8' needs H and I to be positive multiples of ", kFp8Multiple, ", but they are ",
                    width, " and ", hidden.units);
    MOEFUSE_REQUIRE(size_of(dtype_of(type)) == 2, "precision='fp8' gives its results in bfloat16 or float16, not in ",
                    describe(type));
  }
}

}  // namespace moefuse::ops
