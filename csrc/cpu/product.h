// What the products of all kinds share.
#pragma once

#include "common/fp8.h"
#include "common/quantized.h"
#include "cpu/loops.h"

namespace moefuse::cpu {

template <class T>
constexpr auto kRealType =
    std::is_same_v<T, double> ? torch::headeronly::ScalarType::Double : torch::headeronly::ScalarType::Float;

void multiply_into(const torch::stable::Tensor& out, const torch::stable::Tensor& a, const torch::stable::Tensor& b);

// [rows, columns] fp32.
torch::stable::Tensor quantized_sums(const QuantizedProduct& product, int group, Range rows);
torch::stable::Tensor fp8_sums(const Fp8Product& product, int group, Range rows, Range depth);

}  // namespace moefuse::cpu
