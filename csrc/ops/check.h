// Argument checks. Each error names the argument, what was expected and what came.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace moefuse::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;

constexpr int64_t kMaxExperts = 4096;
constexpr int64_t kMaxTopK = 64;
constexpr int64_t kMaxRank = 1 << 16;
constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxWidth = int64_t{1} << 30;  // leaves room to round up to tiles in 32 bits

// Python sees a ValueError. The parts of the message are evaluated only on failure.
#define MOEFUSE_REQUIRE(condition, ...)                  \
  do {                                                   \
    if (!(condition)) ::moefuse::ops::fail(__VA_ARGS__); \
  } while (false)

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

inline Sizes sizes_of(const Tensor& tensor) { return tensor.sizes().vec(); }

std::string describe(const Sizes& sizes);
std::string describe(ScalarType type);
std::string describe_shape(const Tensor& tensor);

bool is_float(ScalarType type);

// An argument and its name. Every check returns the argument, so that they chain.
class Argument {
 public:
  Argument(const char* name, const Tensor& tensor) : name_(name), tensor_(tensor) {}

  // bf16, fp16, fp32 or fp64.
  const Argument& is_float() const;
  // A float type that the tensor's device computes in.
  const Argument& is_computable() const;
  // A float type that autocast converts.
  const Argument& is_castable() const;
  // int32 or int64.
  const Argument& is_index() const;
  const Argument& has_type(ScalarType type, const char* because) const;
  const Argument& has_rank(int64_t rank, const char* axes) const;
  const Argument& has_shape(const Sizes& sizes, const char* axes) const;
  const Argument& is_with(const Argument& other) const;  // on its device

 private:
  const char* name_;
  const Tensor& tensor_;
};

void check_shape(const char* name, const Sizes& actual, const Sizes& wanted, std::string_view axes);

// Raises if `value`, a size of `name`, is past one of the limits above.
void check_limit(const char* name, const char* what, int64_t value, int64_t limit);

}  // namespace moefuse::ops
