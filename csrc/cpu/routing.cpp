// The steps around the layer's products.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

// Sums weighted rows of T, one after another. A long run of them needs double to be as accurate as a pairwise sum.
template <class T, class Sum = Real<T>>
class RowSum {
 public:
  explicit RowSum(int width) : sum_(width) {}

  void add(Real<T> weight, const void* array, int64_t start) {
    const T* row = static_cast<const T*>(array) + start;
    for (size_t i = 0; i < sum_.size(); ++i) sum_[i] += weight * widen(row[i]);
  }

  void add(Real<T> weight, Floats array, int64_t start) {
    for (size_t i = 0; i < sum_.size(); ++i) sum_[i] += weight * array.get<Real<T>>(start + i);
  }

  void write(Floats out, int64_t start) const {
    for (size_t i = 0; i < sum_.size(); ++i) out.set(start + i, sum_[i]);
  }

 private:
  std::vector<Sum> sum_;
};

}  // namespace

void run(const Sort& sort) {
  const Plan& plan = sort.plan;
  std::vector<int> next_row(plan.experts + 1);
  for (int slot = 0; slot < plan.slots(); ++slot) ++next_row[sort.bin(slot)];
  for (int bin = 0, row = 0; bin <= plan.experts; ++bin) {
    const int count = next_row[bin];
    next_row[bin] = row;
    row += count;
    if (bin < plan.experts) plan.ends()[bin] = row;
  }
  for (int slot = 0; slot < plan.slots(); ++slot) {
    const int bin = sort.bin(slot);
    sort.place(slot, bin, next_row[bin]++);
  }
}

void run(const Combine& combine) {
  const Plan& plan = combine.plan;
  const int64_t width = combine.width;
  with_type(combine.rows.dtype, [&](auto type) {
    using T = decltype(type);
    in_parallel(plan.tokens, width * (plan.top_k + 1), [&](int64_t token) {
      RowSum<T> sum(width);
      if (combine.shared) sum.add(combine.shared_weight, combine.shared, token * width);
      for (int64_t slot = token * plan.top_k; slot < (token + 1) * plan.top_k; ++slot) {
        const int row = plan.row_of_slot()[slot];
        if (!within(row, plan.slots())) continue;
        sum.add(combine.weights ? combine.weights.get<Real<T>>(slot) : 1, combine.rows.data, row * width);
      }
      sum.write(combine.out, token * width);
    });
  });
}

void run(const SortWeights& sort) {
  for (int row = 0; row < sort.plan.slots(); ++row) {
    sort.row_weights.dtype == DType::kFloat64 ? sort.move<double>(row) : sort.move<float>(row);
  }
}

void run(const WeightGrad& grad) {
  const Plan& plan = grad.plan;
  with_type(grad.dout.dtype, [&](auto type) {
    using T = decltype(type);
    in_parallel(plan.slots(), grad.slabs + (grad.down_bias ? grad.width : 0), [&](int64_t row) {
      const int expert = plan.expert_of_row(row), token = plan.token_of_row()[row], slot = plan.slot_of_row()[row];
      double sum = 0;
      if (expert < plan.experts && within(token, plan.tokens)) {
        for (int64_t slab = 0; slab < grad.slabs; ++slab) {
          sum += static_cast<const Real<T>*>(grad.slab_sums)[slab * plan.slots() + row];
        }
        for (int column = 0; column < grad.width && grad.down_bias; ++column) {
          sum += load<T, 1>(grad.dout.data, token * grad.dout_stride + column)[0] *
                 load<T, 1>(grad.down_bias.data, int64_t{expert} * grad.width + column)[0];
        }
      }
      if (within(slot, plan.slots())) grad.out.set(slot, sum);
    });
  });
}

void run(const GroupSum& args) {
  const std::vector<Range> ranges = checked_ranges(args.ends, args.groups, args.rows);
  with_type(args.source.dtype, [&](auto type) {
    using T = decltype(type);
    const auto* weights = static_cast<const Real<T>*>(args.row_weights);
    in_parallel(args.groups, int64_t{args.width} * (args.rows / std::max(args.groups, 1) + 1), [&](int64_t group) {
      RowSum<T, double> sum(args.width);
      for (int row = ranges[group].begin; row < ranges[group].end; ++row) {
        const int source = args.gather.index ? args.gather.index[row] : row;
        if (args.gather.index && !within(source, args.gather.size)) continue;
        sum.add(weights ? weights[row] : 1, args.source.data, source * args.source_stride);
      }
      sum.write(args.out, group * args.width);
    });
  });
}

}  // namespace moefuse::cpu
