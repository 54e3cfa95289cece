#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {

void run(const SoftmaxGrad& args) {
  with_type(args.y.dtype, [&](auto type) {
    using T = decltype(type);
    in_parallel(args.rows, args.width, [&](int64_t row) {
      const int64_t start = args.start(row), width = args.data_in(row);
      const T *grad = static_cast<const T*>(args.grad.data) + start, *y = static_cast<const T*>(args.y.data) + start;
      double sum = 0;  // One float would drift along a long row.
      for (int64_t column = 0; column < width; ++column) {
        sum += widen(grad[args.offset(column)]) * widen(y[args.offset(column)]);
      }
      const Real<T> front = sum;
      for (int copy = 0; copy < args.copies && args.front; ++copy) args.front.set(row * args.copies + copy, front);
      for (int64_t column = 0; column < width && args.out; ++column) {
        const int64_t at = args.offset(column);
        static_cast<T*>(args.out.data)[start + at] = narrow<T>((widen(grad[at]) - front) * widen(y[at]));
      }
    });
  });
}

}  // namespace moefuse::cpu
