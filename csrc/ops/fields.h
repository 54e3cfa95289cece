// Operators with many arguments take them as one struct. Its `fields(visit)` calls `visit(prefix, name, member)` for
// each, and that one list gives both the flat schema and the way from PyTorch's stack to the struct.
#pragma once

#include <torch/csrc/stable/library.h>

#include "ops/check.h"

namespace moefuse::ops {

// A tensor that the operator writes to, if it is given.
struct WrittenTensor : OptionalTensor {};

template <class Arguments>
std::string schema_of() {
  std::string text;
  int written = 0;
  Arguments().fields([&](const char* prefix, const char* name, const auto& member) {
    using T = std::decay_t<decltype(member)>;
    text += text.empty() ? "(" : ", ";
    if constexpr (std::is_same_v<T, Tensor>)
      text += "Tensor ";
    else if constexpr (std::is_same_v<T, OptionalTensor>)
      text += "Tensor? ";
    else if constexpr (std::is_same_v<T, WrittenTensor>)
      text += std::string("Tensor(") + char('a' + written++) + "!)? ";
    else if constexpr (std::is_same_v<T, bool>)
      text += "bool ";
    else if constexpr (std::is_same_v<T, int64_t>)
      text += "int ";
    else if constexpr (std::is_same_v<T, std::optional<int64_t>>)
      text += "SymInt? ";
    else if constexpr (std::is_same_v<T, double>)
      text += "float ";
    else if constexpr (std::is_same_v<T, std::optional<double>>)
      text += "float? ";
    else if constexpr (std::is_same_v<T, std::optional<ScalarType>>)
      text += "ScalarType? ";
    else
      static_assert(!sizeof(T), "no schema type; PyTorch leaks a string's memory, so pass a number");
    text += std::string(prefix) + name;
  });
  return text + ")";
}

// The kernel to register for a function from such a struct to a vector of tensors, or of optional ones.
template <class Arguments, auto kFunction>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments;
  const StableIValue* next = stack;
  arguments.fields([&](const char*, const char*, auto& member) {
    using T = std::decay_t<decltype(member)>;
    using Plain = std::conditional_t<std::is_same_v<T, WrittenTensor>, OptionalTensor, T>;
    static_cast<Plain&>(member) = torch::stable::detail::to<Plain>(*next++);
  });
  for (const auto& result : kFunction(arguments)) *stack++ = torch::stable::detail::from(result);
}

}  // namespace moefuse::ops
