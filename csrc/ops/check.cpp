#include "ops/check.h"

#include <algorithm>

namespace moefuse::ops {
namespace {

std::string describe_device(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

}  // namespace

std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe(ScalarType type) {
  switch (type) {
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Half: return "float16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Byte: return "uint8";
    case ScalarType::Char: return "int8";
    case ScalarType::Short: return "int16";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    case ScalarType::Bool: return "bool";
    default: return torch::headeronly::toString(type);
  }
}

std::string describe_shape(const Tensor& tensor) { return describe(sizes_of(tensor)); }

bool is_float(ScalarType type) {
  return type == ScalarType::BFloat16 || type == ScalarType::Half || type == ScalarType::Float ||
         type == ScalarType::Double;
}

const Argument& Argument::is_float() const {
  const ScalarType type = tensor_.scalar_type();
  MOEFUSE_REQUIRE(ops::is_float(type), name_, " must be bfloat16, float16, float32 or float64, but is ",
                  describe(type));
  return *this;
}

const Argument& Argument::is_computable() const {
  is_float();
  MOEFUSE_REQUIRE(tensor_.is_cpu() || tensor_.scalar_type() != ScalarType::Double, name_,
                  " must be bfloat16, float16 or float32 on CUDA, but is float64");
  return *this;
}

const Argument& Argument::is_castable() const {
  is_float();
  MOEFUSE_REQUIRE(tensor_.scalar_type() != ScalarType::Double, name_,
                  " must be bfloat16, float16 or float32 under autocast, but is float64");
  return *this;
}

const Argument& Argument::is_index() const {
  const ScalarType type = tensor_.scalar_type();
  MOEFUSE_REQUIRE(type == ScalarType::Int || type == ScalarType::Long, name_, " must be int32 or int64, but is ",
                  describe(type));
  return *this;
}

const Argument& Argument::has_type(ScalarType type, const char* because) const {
  MOEFUSE_REQUIRE(tensor_.scalar_type() == type, name_, " must be ", describe(type), because, ", but is ",
                  describe(tensor_.scalar_type()));
  return *this;
}

const Argument& Argument::has_rank(int64_t rank, const char* axes) const {
  MOEFUSE_REQUIRE(tensor_.dim() == rank, name_, " must have shape ", axes, ", but has ", describe_shape(tensor_));
  return *this;
}

const Argument& Argument::has_shape(const Sizes& sizes, const char* axes) const {
  const auto actual = tensor_.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), actual.begin(), actual.end())) check_shape(name_, actual.vec(), sizes, axes);
  return *this;
}

const Argument& Argument::is_with(const Argument& other) const {
  const Tensor& anchor = other.tensor_;
  const bool same = anchor.is_cpu() ? tensor_.is_cpu()
                                    : tensor_.is_cuda() && anchor.is_cuda() &&
                                          tensor_.get_device_index() == anchor.get_device_index();
  MOEFUSE_REQUIRE(same, name_, " must be on the device of ", other.name_, ", ", describe_device(anchor), ", but is on ",
                  describe_device(tensor_));
  return *this;
}

void check_shape(const char* name, const Sizes& actual, const Sizes& wanted, std::string_view axes) {
  MOEFUSE_REQUIRE(actual == wanted, name, " must have shape ", axes, axes.back() == ']' ? " = " : ", that is ",
                  describe(wanted), ", but has ", describe(actual));
}

void check_limit(const char* name, const char* what, int64_t value, int64_t limit) {
  MOEFUSE_REQUIRE(value <= limit, name, " has ", value, " ", what, ", but the limit is ", limit,
                  limit == kMaxRows ? " (below 2^31)" : "");
}

}  // namespace moefuse::ops
