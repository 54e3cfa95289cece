// Grouped products: libtorch's matmul on each group, in fp32 or fp64, and then the epilogue row by row.
#include "cpu/product.h"

#include <algorithm>
#include <array>
#include <functional>

#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

using torch::stable::Tensor;

// A range along one of an operand's axes.
struct Axis {
  Range range;
  int64_t stride;
  Gather gather = {};
};

// The block as a matrix of Real<T>: a view if it is one already, otherwise a copy.
template <class T>
Tensor real_matrix(const T* data, const Axis& down, const Axis& across) {
  if (across.gather.index || (!down.gather.index && across.stride > down.stride)) {
    return torch::stable::transpose(real_matrix(data, across, down), 0, 1);
  }
  const int height = down.range.size(), width = across.range.size();
  data += across.range.begin * across.stride;
  if (std::is_same_v<T, Real<T>> && !down.gather.index) {
    return torch::stable::from_blob(const_cast<T*>(data + down.range.begin * down.stride), {height, width},
                                    {down.stride, across.stride},
                                    torch::stable::Device(torch::headeronly::DeviceType::CPU), kRealType<T>);
  }
  const Tensor matrix = torch::stable::empty({height, width}, kRealType<T>);
  auto* copy = static_cast<Real<T>*>(matrix.data_ptr());
  in_parallel(height, width, [&](int64_t line) {
    const int position = down.range.begin + line;
    const int source = down.gather.index ? down.gather.index[position] : position;
    const bool real = !down.gather.index || within(source, down.gather.size);
    for (int i = 0; i < width; ++i)
      copy[line * width + i] = real ? widen(data[source * down.stride + i * across.stride]) : 0;
  });
  return matrix;
}

// [rows, columns], over the given depth.
template <class T>
Tensor multiply(const Problem& problem, const Operand& b, int columns, int group, Range rows, Range depth) {
  Tensor sums = torch::stable::empty({rows.size(), columns}, kRealType<T>);
  if (depth.size() == 0) return torch::stable::zero_(sums);

  const auto start = [&](const Operand& operand) {
    return advance<const T>(operand.data, group * operand.group_stride);
  };
  Axis a_rows = {rows, problem.a.outer_stride}, a_depth = {depth, problem.a.depth_stride};
  (problem.split == Split::kRows ? a_rows : a_depth).gather = problem.gather;
  multiply_into(sums, real_matrix(start(problem.a), a_rows, a_depth),
                real_matrix(start(b), {depth, b.depth_stride}, {{0, columns}, b.outer_stride}));
  return sums;
}

// Adds `terms` to the sums from column `first` on.
template <class T>
void add(const Tensor& sums, const Tensor& terms, int first) {
  const int64_t width = terms.size(1);
  for (int64_t line = 0; line < sums.size(0); ++line) {
    auto* to = static_cast<Real<T>*>(sums.data_ptr()) + line * sums.size(1) + first;
    std::transform(to, to + width, static_cast<const Real<T>*>(terms.data_ptr()) + line * width, to, std::plus());
  }
}

template <class T>
void add_extensions(const Tensor& sums, const Product& product, int group, Range rows) {
  for (const Extension& extension : product.extensions) {
    if (extension.depth == 0 || group == product.groups) continue;
    Problem more = product;
    more.a = extension.a;
    more.gather = {};
    add<T>(sums, multiply<T>(more, extension.b, product.columns.count, group, rows, {0, extension.depth}), 0);
  }
}

template <class T>
Tensor sums_of(const Product& product, int group, Range rows, Range depth) {
  const int columns = product.columns.count;
  const Tensor sums = multiply<T>(product, product.b, columns, group, rows, product.b_up ? Range{} : depth);
  if (product.b_up) {
    Operand up = product.b;
    up.data = product.b_up;
    add<T>(sums, multiply<T>(product, product.b, columns / 2, group, rows, depth), 0);
    add<T>(sums, multiply<T>(product, up, columns / 2, group, rows, depth), columns / 2);
  }
  add_extensions<T>(sums, product, group, rows);
  return sums;
}

// Gives a group's sums, [rows, columns] of Real<T>.
using SumsOf = std::function<Tensor(int group, Range rows, Range depth)>;

template <class T, class Op>
void run_group(const Problem& product, const Op& op, const SumsOf& sums_of, int group, Range rows, Range depth) {
  using Value = typename Op::Value;
  if (rows.size() == 0) return;
  const Columns columns = product.columns;
  const Tensor tensor = sums_of(group, rows, depth);
  const auto* sums = static_cast<const Real<T>*>(tensor.data_ptr());
  const bool has_bias = product.bias && group < product.groups;
  const T* bias = has_bias ? static_cast<const T*>(product.bias) + int64_t{group} * columns.count : nullptr;

  const auto finish = [&](int64_t line) {
    for (int slice = 0; slice < columns.computed(); slice += Op::kSlabs * kSlab) {
      const auto values = [&](int offset) {
        const int column = std::min(columns.stored(slice + offset), columns.count - 1);  // The rest is ignored.
        return Pack<Value, 1>{narrow<Value>(sums[line * columns.count + column] + (bias ? widen(bias[column]) : 0))};
      };
      const Corner corner = {group, static_cast<int>(rows.begin + line), slice};
      [[maybe_unused]] Real<Value> sum = 0;
      for (int offset = 0; offset < kSlab; ++offset) sum += apply_directly(op, corner, offset, values);
      if constexpr (Op::kSumsRows) op.put_sum(op.locate(corner), {0, 0, 0, true}, sum);
    }
  };
  if (!Op::kScatters) return in_parallel(rows.size(), columns.count, finish);
  for (int line = 0; line < rows.size(); ++line) finish(line);
}

template <class T, class Op>
void run_groups(const Problem& product, const Op& op, Window window, const SumsOf& sums_of) {
  const Range all_rows = {0, product.rows}, all_depth = {0, product.depth};
  const bool by_rows = product.split == Split::kRows, by_depth = product.split == Split::kDepth;
  std::vector<Range> ranges;
  if (by_rows || by_depth)
    ranges = checked_ranges(product.ends, product.groups, by_rows ? product.rows : product.depth);
  if (product.columns.count == 0) return;

  for (int group = 0; group < product.groups; ++group) {
    if (!window.holds(group)) continue;
    run_group<T>(product, op, sums_of, group, by_rows ? ranges[group] : all_rows, by_depth ? ranges[group] : all_depth);
  }
  if (by_rows && product.zero_rest && window.holds(product.groups)) {
    run_group<T>(product, op, sums_of, product.groups, {ranges.empty() ? 0 : ranges.back().end, product.rows}, {0, 0});
  }
}

template <class T, class Epilogues>
void finish_groups(const Problem& product, const Epilogues& any, Window window, const SumsOf& sums_of) {
  with_epilogue(any, [&](const auto& epilogue) { run_groups<T>(product, op_of<T>(epilogue), window, sums_of); });
}

}  // namespace

// Unlike matmul, the overload with an output pays no heed to autocast.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  using torch::stable::detail::from;
  std::array<StableIValue, 3> stack = {from(a), from(b), from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "out", stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // owns a reference
}

void run(const Product& product, const AnyEpilogue& epilogue) {
  with_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    finish_groups<T>(product, epilogue, product.window,
                     [&](int group, Range rows, Range depth) { return sums_of<T>(product, group, rows, depth); });
  });
}

void run(const Fp8Product& product, const AnyEpilogue& epilogue) {
  const Product& pairs = product.pairs;
  with_type(pairs.dtype, [&](auto type) {
    using T = decltype(type);
    finish_groups<T>(pairs, epilogue, pairs.window, [&](int group, Range rows, Range depth) {
      Tensor sums = fp8_sums(product, group, rows, depth);
      add_extensions<T>(sums, pairs, group, rows);
      return sums;
    });
  });
}

void run(const SummedProduct& product, const AnyEpilogue& epilogue) {
  using T = BFloat16;
  finish_groups<T>(product, epilogue, {}, [&](int group, Range rows, Range) {
    const int64_t columns = product.columns.count;
    const Tensor sums = multiply<T>(product, {}, columns, group, rows, {0, 0});
    for (int64_t line = 0; line < rows.size() && group < product.groups; ++line) {
      float* to = static_cast<float*>(sums.data_ptr()) + line * columns;
      for (const auto& [data, first, count] : product.terms) {
        for (int i = 0; i < count; ++i) to[first + i] += load<T, 1>(data, (rows.begin + line) * count + i)[0];
      }
    }
    return sums;
  });
}

void run(const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  with_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    finish_groups<T>(product, epilogue, {}, [&](int group, Range rows, Range depth) {
      if (depth.size() > 0) return quantized_sums(product, group, rows);
      return multiply<T>(product, {}, product.columns.count, group, rows, depth);
    });
  });
}

}  // namespace moefuse::cpu
