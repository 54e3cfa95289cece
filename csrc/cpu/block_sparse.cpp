// Block-sparse products: for each line of blocks, one of libtorch's matmuls, in fp32 or fp64, on the features it
// touches.
#include "common/block_plan.h"
#include "cpu/product.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

using torch::stable::Tensor;
using Entries = std::vector<BlockLines::Entry>;

// Samples are taken this many at a time, which bounds the copies and keeps them in cache.
constexpr int kChunk = 512;
// The weights' gradient sums over the samples. A BLAS may add a chunk's terms one by one, so fewer err less.
constexpr int kSummedChunk = 128;

// Dense, and zero at first.
template <class R>
struct Matrix {
  int64_t height, width;
  std::vector<R> values = std::vector<R>(height * width);

  R* operator[](int64_t row) { return values.data() + row * width; }

  Tensor view() {
    return torch::stable::from_blob(values.data(), {height, width}, {width, 1},
                                    torch::stable::Device(torch::headeronly::DeviceType::CPU), kRealType<R>);
  }

  // The rows that the entries' blocks multiply.
  Matrix rows_of(const Entries& entries, int size) {
    Matrix rows = {static_cast<int64_t>(entries.size()) * size, width};
    for (size_t i = 0; i < entries.size(); ++i)
      std::copy_n((*this)[entries[i].position * size], size * width, rows[i * size]);
    return rows;
  }
};

template <class T>
T& element(const Features& features, int64_t sample, int64_t feature) {
  return const_cast<T*>(
      static_cast<const T*>(features.data))[sample * features.sample_stride + feature * features.feature_stride];
}

// [features, samples], in which a block's features are one stretch of memory.
template <class T>
Matrix<Real<T>> by_features(const Features& source, int features, Range samples) {
  Matrix<Real<T>> matrix = {features, samples.size()};
  in_parallel(features, samples.size(), [&](int64_t feature) {
    for (int i = 0; i < samples.size(); ++i) matrix[feature][i] = widen(element<T>(source, samples.begin + i, feature));
  });
  return matrix;
}

template <class Body>
void for_each_chunk(int samples, int chunk, const Body& body) {
  for (int first = 0; first < samples; first += chunk) body(Range{first, std::min(first + chunk, samples)});
}

template <class R>
R gate_of(const void* gate, int64_t block) {
  return gate ? static_cast<const R*>(gate)[block] : 1;
}

template <class R>
Entries open_entries(const BlockLines& lines, int line, const void* gate) {
  Entries open;
  std::copy_if(lines.entries + lines.starts[line], lines.entries + lines.starts[line + 1], std::back_inserter(open),
               [&](BlockLines::Entry entry) { return gate_of<R>(gate, entry.block) != 0; });
  return open;
}

// [the line's features, those that it reads]
template <class T>
Matrix<Real<T>> gated_weights(const SparseProduct& product, const Entries& entries) {
  const int size = product.plan.size;
  const int out_stride = product.transposed ? size : 1, in_stride = product.transposed ? 1 : size;
  Matrix<Real<T>> weights = {size, static_cast<int64_t>(entries.size()) * size};
  for (size_t i = 0; i < entries.size(); ++i) {
    const T* block = static_cast<const T*>(product.w) + int64_t{entries[i].block} * size * size;
    const auto gate = gate_of<Real<T>>(product.gate, entries[i].block);
    for (int out = 0; out < size; ++out) {
      for (int in = 0; in < size; ++in)
        weights[out][i * size + in] = gate * widen(block[out * out_stride + in * in_stride]);
    }
  }
  return weights;
}

template <class T>
void multiply(const SparseProduct& product, Range samples) {
  const BlockLines& lines = product.lines();
  const int size = product.plan.size;
  auto x = by_features<T>(product.x, lines.length * size, samples);
  in_parallel(lines.count, int64_t{size} * size * samples.size(), [&](int line) {
    const Entries entries = open_entries<Real<T>>(lines, line, product.gate);
    Matrix<Real<T>> sums = {size, samples.size()};
    if (!entries.empty())
      multiply_into(sums.view(), gated_weights<T>(product, entries).view(), x.rows_of(entries, size).view());
    for (int i = 0; i < samples.size(); ++i) {
      for (int j = 0, feature = line * size; j < size; ++j, ++feature) {
        const Real<T> bias = product.bias ? widen(static_cast<const T*>(product.bias)[feature]) : 0;
        element<T>(product.y, samples.begin + i, feature) = narrow<T>(sums[j][i] + bias);
      }
    }
  });
}

// Adds these samples' xᵀ · grad to `sums`, [blocks, size · size].
template <class T>
void add_outer_products(Matrix<Real<T>>& sums, const SparseWeightGrad& args, const SparseWeightGrad::TimeStep& step,
                        Range samples) {
  const BlockLines& lines = args.plan.columns;
  const int size = args.plan.size;
  auto x = by_features<T>(step.x, lines.length * size, samples);
  auto grad = by_features<T>(step.grad, lines.count * size, samples);
  in_parallel(lines.count, sums.width * samples.size(), [&](int line) {
    const Entries entries = open_entries<Real<T>>(lines, line, args.gate_grad ? nullptr : args.gate);
    if (entries.empty()) return;
    Matrix<Real<T>> terms = {static_cast<int64_t>(entries.size()) * size, size};
    multiply_into(terms.view(), x.rows_of(entries, size).view(),
                  torch::stable::transpose(grad.rows_of({{line, 0}}, size).view(), 0, 1));
    for (size_t i = 0; i < entries.size(); ++i) {
      Real<T>* block = sums[entries[i].block];
      std::transform(block, block + sums.width, terms[i * size], block, std::plus());
    }
  });
}

template <class T>
void finish_block(const SparseWeightGrad& args, int64_t block, const Real<T>* sums) {
  using R = Real<T>;
  const int area = args.plan.size * args.plan.size;
  const int64_t first = block * area;
  if (args.gate_grad) {
    double total = 0;
    for (int i = 0; i < area; ++i) total += double{sums[i]} * widen(static_cast<const T*>(args.w)[first + i]);
    static_cast<R*>(args.gate_grad)[block] = total;
  }
  if (!args.out) return;
  const R gate = gate_of<R>(args.gate, block), alpha = args.alpha, beta = args.beta;
  for (int i = 0; i < area; ++i) {
    const R fresh = gate != 0 ? alpha * gate * sums[i] : 0;
    args.out.set(first + i, args.beta != 0 ? fresh + beta * args.out.get<R>(first + i) : fresh);
  }
}

}  // namespace

void run(const SparseProduct& product) {
  check_plan(product.plan);
  with_type(product.dtype, [&](auto type) {
    for_each_chunk(product.samples, kChunk, [&](Range samples) { multiply<decltype(type)>(product, samples); });
  });
}

void run(const SparseWeightGrad& args) {
  check_plan(args.plan);
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    Matrix<Real<T>> sums = {args.plan.blocks, args.plan.size * args.plan.size};
    for (const auto* step = args.steps; step != args.steps + args.step_count; ++step)
      for_each_chunk(step->samples, kSummedChunk,
                     [&](Range samples) { add_outer_products<T>(sums, args, *step, samples); });
    in_parallel(sums.height, sums.width, [&](int64_t block) { finish_block<T>(args, block, sums[block]); });
  });
}

}  // namespace moefuse::cpu
