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
#endif
};

}  // namespace

Activation<double> parse_activation(const std::string& name, std::optional<double> any_limit, double alpha) {
  const double limit = any_limit.value_or(std::numeric_limits<double>::infinity());
  for (const NamedActivation& named : kActivations) {
    if (name != named.name) continue;
    MOEFUSE_REQUIRE(limit >= 0, "limit must be None or at least 0, but is ", limit);
    MOEFUSE_REQUIRE(named.gated || !any_limit, "limit needs a gated activation, but activation is '", named.name, "'");
    MOEFUSE_REQUIRE(!named.oai || std::isfinite(alpha), "alpha must be finite, but is ", alpha);
    return {named.curve, named.gated, named.oai ? alpha : 1, named.oai ? 1.0 : 0.0, limit};
  }
  std::string names;
  for (const NamedActivation& named : kActivations) names += (names.empty() ? "" : ", ") + std::string(named.name);
  fail("activation must be one of ", names, ", but is '", name, "'");
}

void check_slots(const char* name, const Tensor& tensor, const Tensor& x) {
  MOEFUSE_REQUIRE(x.dim() >= 1, "x must have shape [..., H], but has no axes");
  MOEFUSE_REQUIRE(tensor.dim() >= 1, name, " must have shape [..., k], but has no axes");
  Sizes sizes = sizes_of(x);
  sizes.back() = tensor.size(tensor.dim() - 1);
  Argument(name, tensor).has_shape(sizes, "[..., k], with the leading axes of x,").is_with({"x", x});
  check_limit(name, "experts per token", sizes.back(), kMaxTopK);
  check_limit(name, "slots", tensor.numel(), kMaxRows);
  check_limit("x", "tokens", count_rows(x), kMaxRows);
}

Layer::Layer(const LayerArguments& arguments) {
  const auto& [x, expert_weights, gate_up, down, gate_up_bias, down_bias, name, interleaved, limit, alpha, autocast,
               gate_up_lora, down_lora] = arguments;
  const Activation<double> activation = parse_activation(name, limit, alpha);
  const Argument anchor("x", x);
  anchor.is_computable();
  Argument("expert_weights", expert_weights).is_float();
  // Autocast leaves float64 alone.
  casts_ = autocast && x.scalar_type() != ScalarType::Double;
  type = casts_ ? *autocast : x.scalar_type();
  MOEFUSE_REQUIRE(!casts_ || (is_float(type) && type != ScalarType::Double), "cannot autocast to ", describe(type));

  const char* gate_up_axes = activation.gated ? "[E, 2I, H], with the H of x," : "[E, I, H], with the H of x,";
  Argument("gate_up", gate_up).has_rank(3, gate_up_axes);
  const int64_t groups = gate_up.size(0), inputs = gate_up.size(1), model = x.size(x.dim() - 1);
  const int64_t units = activation.gated ? inputs / 2 : inputs;
  MOEFUSE_REQUIRE(!activation.gated || inputs % 2 == 0, "gate_up must have shape [E, 2I, H] for activation '", name,
                  "', but has ", describe_shape(gate_up));
  check_operand(Argument("gate_up", gate_up).has_shape({groups, inputs, model}, gate_up_axes).is_with(anchor));
  MOEFUSE_REQUIRE(sizes_of(down) == Sizes({groups, model, units}),
                  "down must have shape [E, H, I] = ", describe({groups, model, units}), " to follow gate_up ",
                  describe_shape(gate_up), " and activation '", name, "', but has ", describe_shape(down));
  check_operand(Argument("down", down).is_with(anchor));
  if (gate_up_bias) {
    check_operand(Argument("gate_up_bias", *gate_up_bias)
                      .has_shape({groups, inputs}, activation.gated ? "[E, 2I]" : "[E, I]")
                      .is_with(anchor));
  }
  if (down_bias) check_operand(Argument("down_bias", *down_bias).has_shape({groups, model}, "[E, H]").is_with(anchor));
  check_adapter("gate_up", gate_up_lora, gate_up, anchor);
  check_adapter("down", down_lora, down, anchor);
  check_limit("gate_up", "experts", groups, kMaxExperts);
  check_limit("gate_up", "rows", inputs, kShiftableStride - 1);
  check_limit("x", "columns", model, kShiftableStride - 1);

  tokens = count_rows(x);
  top_k = expert_weights.size(expert_weights.dim() - 1);
  experts = groups;
  width = model;
  hidden = Hidden::of(activation, units, interleaved);
}

void Layer::check_operand(const Argument& argument) const {
  casts_ ? argument.is_castable() : argument.has_type(type, " like x");
}

void Layer::check_adapter(const std::string& name, const Adapter& adapter, const Tensor& weights,
                          const Argument& x) const {
  if (!adapter.a && !adapter.b) return;
  const std::string a_name = name + "_lora_a", b_name = name + "_lora_b";
  MOEFUSE_REQUIRE(adapter.a && adapter.b, a_name, " and ", b_name, " must be given together, but ",
                  adapter.a ? b_name : a_name, " is None");
  const Argument a(a_name.c_str(), *adapter.a), b(b_name.c_str(), *adapter.b);
  const int64_t groups = weights.size(0);
  a.has_rank(3, "[E, r, in]");
  const int64_t rank = adapter.a->size(1);
  a.has_shape({groups, rank, weights.size(2)}, "[E, r, in]");
  b.has_shape({groups, weights.size(1), rank}, "[E, out, r]");
  check_limit(a_name.c_str(), "rows", rank, kMaxRank);
  // Adapters are cast even without autocast, since they are usually kept in float32 over narrower weights.
  a.is_float().is_with(x);
  b.is_float().is_with(x);
}

Product Layer::by_rows(const Plan& plan, const Tensor& rows, Operand weights, int columns) const {
  const int depth = rows.size(1);
  return {dtype_of(type), Split::kRows, experts, slots(), depth, {columns}, {plan.ends()}, keeping_rows(rows), weights};
}

Product Layer::by_depth(const Plan& plan, const Tensor& token_rows, const Tensor& rows) const {
  const int height = token_rows.size(1), columns = rows.size(1);
  return {dtype_of(type),
          Split::kDepth,
          experts,
          height,
          slots(),
          {columns},
          {plan.ends()},
          keeping_columns(token_rows),
          keeping_columns(rows),
          plan.gather()};
}

}  // namespace moefuse::ops
