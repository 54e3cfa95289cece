// Quantises activations, and measures a tensor.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {

void run(const QuantizeRows& args) {
  in_parallel(args.rows, args.width, [&](int64_t row) {
    const auto value = [&](int column) { return args.source.get<float>(row * args.stride + column); };
    float most = 0;
    for (int column = 0; column < args.width; ++column) most = greater_magnitude(most, value(column));
    const float scale = args.scales[row] = most / args.kMost;
    for (int column = 0; column < args.width; ++column)
      args.out[row * args.width + column] = args.round(value(column), scale);
  });
}

void run(const Measure& args) {
  const int64_t length = ceil_div(args.count, args.parts);
  in_parallel(args.parts, length, [&](int64_t part) {
    Tally tally;
    for (int64_t i = part * length; i < std::min((part + 1) * length, args.count); ++i)
      tally.add(args.tally(args.values.get<double>(i)));
    args.tallies[part] = tally;
  });
}

}  // namespace moefuse::cpu
