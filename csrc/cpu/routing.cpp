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
  if (const int used = plan.slots() - next_row[plan.experts]; used > plan.rows())
    throw std::invalid_argument(std::to_string(used) + " slots are not skipped, which is more than max_rows");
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
        if (!within(row, plan.rows())) continue;
        sum.add(combine.weights ? combine.weights.get<Real<T>>(slot) : 1, combine.rows.data, row * width);
      }
      sum.write(combine.out, token * width);
    });
  });
}

void run(const SortWeights& sort) {
  for (int row = 0; row < sort.order.rows; ++row) {
    sort.row_weights.dtype == DType::kFloat64 ? sort.move<double>(row) : sort.move<float>(row);
  }
}

void run(const SortRows& sort) {
  with_type(sort.source.dtype, [&](auto type) {
    using T = decltype(type);
    auto* weights = static_cast<Real<T>*>(sort.row_weights);
    in_parallel(sort.order.rows, sort.width, [&](int64_t row) {
      const int token = sort.order.is_grouped(row) ? sort.order.token_of(row) : -1;
      const auto value = [&](int i) {
        return token < 0 ? 0 : load<T, 1>(sort.source.data, token * sort.source_stride + i)[0];
      };
      Real<T> factor = weights ? weights[row] : 1;
      if (sort.powers) {
        float greatest = 0;
        for (int i = 0; i < sort.width; ++i) greatest = std::max<float>(greatest, std::abs(value(i)));
        factor = sort.powers[row] = SortRows::power_for(factor, greatest);
        weights[row] /= factor;
      }
      T* out = static_cast<T*>(sort.out) + row * sort.out_stride;
      for (int i = 0; i < sort.width; ++i) out[i] = narrow<T>(factor * value(i));
    });
  });
}

void run(const WeightGrad& grad) {
  const Order& order = grad.order;
  with_type(grad.tokens.dtype, [&](auto type) {
    using T = decltype(type);
    in_parallel(order.slot_count(), grad.slabs + (grad.partners ? grad.width : 0), [&](int64_t row) {
      const int expert = order.expert_of(row), token = order.token_of(row), slot = order.slot_of(row);
      double sum = 0;
      if (order.is_grouped(row) && expert < order.experts && token >= 0) {
        for (int64_t slab = 0; slab < grad.slabs; ++slab) {
          sum += static_cast<const Real<T>*>(grad.slab_sums)[slab * order.rows + row];
        }
        if (grad.powers) sum /= grad.powers[row];
        const int64_t partner = grad.partners_by_row ? row : expert;
        for (int column = 0; column < grad.width && grad.partners; ++column) {
          sum += load<T, 1>(grad.tokens.data, token * grad.token_stride + column)[0] *
                 load<T, 1>(grad.partners.data, partner * grad.width + column)[0];
        }
      }
      if (slot >= 0) grad.out.set(slot, sum);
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
