// The steps around expert parallelism's all-to-alls.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

template <class Step>
void write_items(const Step& step) {
  for (int i = 0; i < step.items(); ++i) step.write(i);
}

template <class Step>
void move_rows(const Step& step, DType dtype, int width) {
  with_type(dtype, [&](auto type) {
    in_parallel(step.items(), width, [&](int64_t row) {
      step.template move<decltype(type), 1>(row, {0, 1}, [](uint32_t only) { return only; });
    });
  });
}

}  // namespace

void run(const KeyCopies& key) { write_items(key); }
void run(const ListCopies& list) { write_items(list); }
void run(const SpreadCopies& spread) { move_rows(spread, spread.envelope.dtype, spread.envelope.width); }
void run(const OpenMessage& open) { move_rows(open, open.envelope.dtype, open.envelope.width); }
void run(const SumCopies& sum) { move_rows(sum, sum.out.dtype, sum.width); }

}  // namespace moefuse::cpu
