// The softmax gradient. A team has a row, or one part of it where the rows are too few to fill the GPU.
#include "cuda/steps.h"
#include "cuda/team.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kMaxLanes = 512;  // With two teams to a multiprocessor, one loads while the other sums.
constexpr int kNzLanes = 8;     // In the NZ layout, neighbours in memory are rows: a warp should hold several.
constexpr int kShortRowBytes = 512;
constexpr int kFewestStepsInAPart = 4;

// More packs keep more loads in flight, but would leave a short row too few lanes to read whole cache lines.
constexpr int kShortPacks = 2, kLongPacks = 4;
static_assert(kShortRowBytes / (kNzLanes * kShortPacks * 16) < kFewestStepsInAPart, "a short row has one part");

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

struct Parts {
  int count;
  int64_t width;
  float* sums;       // [rows, count], if a row has several
  int64_t elements;  // of each input
};

// The columns that a team covers in one step: kPacks packs of each input in each lane. Packs are aligned in memory, so
// a row's first and last may hold parts of other rows, which are read and ignored.
template <class T, int kPacks>
class Window {
  static constexpr int V = kPackSize<T>;

 public:
  __device__ Window(const SoftmaxGrad& args, const Team& team, const Parts& parts)
      : args_(args), team_(team), parts_(parts) {
    start_ = args.start(team.row);
    first_ = blockIdx.y * parts.width - (start_ & (V - 1));
    end_ = min(first_ + parts.width, args.data_in(team.row));
  }

  // Leaves the window at the end of the part.
  __device__ float sum_products() {
    float sum = 0;
    for (move_to(first_);; move_to(first_ + step())) {
      float of_step = 0;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const uint32_t data = data_bits(pack);
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (data >> i & 1) of_step += grad_[pack][i] * y_[pack][i];
        }
      }
      sum += of_step;
      if (first_ + step() >= end_) return sum;
    }
  }

  __device__ void move_to_end() { move_to(first_ + max(end_ - first_ - 1, int64_t{0}) / step() * step()); }

  // Goes back from the end, which is in registers, through what is most likely still in a cache.
  __device__ void write_backwards(float front) {
    for (;; move_to(first_ - step())) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (place(pack) < data_to_) write(pack, front);
      }
      if (first_ <= blockIdx.y * parts_.width) return;
    }
  }

 private:
  __device__ int step() const { return team_.lanes * kPacks * V; }
  __device__ int place(int pack) const { return (pack * team_.lanes + team_.lane) * V; }
  __device__ int64_t index(int pack) const { return start_ + args_.offset(first_ + place(pack)); }

  // Bit i says whether the pack's element i is this row's data.
  __device__ uint32_t data_bits(int pack) const {
    const int before = max(data_from_ - place(pack), 0), until = min(max(data_to_ - place(pack), 0), V);
    return ((1u << until) - 1) >> before << before;
  }

  __device__ void move_to(int64_t column) {
    first_ = column;
    data_from_ = max(-column, int64_t{0});
    data_to_ = min(max(end_ - column, int64_t{0}), int64_t{step()});
    const int whole_to = min((parts_.elements & -V) - start_ - column, int64_t{data_to_});
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (place(pack) >= whole_to) continue;
      grad_[pack] = load<T, V>(args_.grad.data, index(pack));
      y_[pack] = load<T, V>(args_.y.data, index(pack));
    }
    if (whole_to == data_to_) return;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (place(pack) != whole_to) continue;
#pragma unroll 1
      for (int i = 1; i <= parts_.elements % V; ++i) {
        push_front(grad_[pack], load<T, 1>(args_.grad.data, parts_.elements - i));
        push_front(y_[pack], load<T, 1>(args_.y.data, parts_.elements - i));
      }
    }
  }

  // Registers have no run-time index, so the pack in which the inputs end is filled from its front, last element first.
  static __device__ void push_front(Pack<T, V>& pack, Pack<T, 1> element) {
    using Bits = unsigned __int128;
    pack = bit_cast<Pack<T, V>>(bit_cast<Bits>(pack) << 8 * sizeof(T) | widen_bits<Bits>(element));
  }

  __device__ void write(int pack, float front) const {
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = (grad_[pack][i] - front) * y_[pack][i];
    T* out = static_cast<T*>(args_.out.data) + index(pack);
    const uint32_t data = data_bits(pack);
    // A plain store would be split up, to share instructions with those below.
    if (data == (1u << V) - 1) return __stwb(reinterpret_cast<uint4*>(out), bit_cast<uint4>(Pack<T, V>::round(values)));
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (data >> i & 1) out[i] = narrow<T>(values[i]);
    }
  }

  const SoftmaxGrad& args_;
  const Team& team_;
  const Parts& parts_;
  int64_t start_;            // of the row, in memory
  int64_t first_;            // the window's first column; a misaligned row begins before 0
  int64_t end_;              // of the part's columns
  int data_from_, data_to_;  // places in the window
  Pack<T, V> grad_[kPacks], y_[kPacks];
};

template <class T, int kPacks>
__global__ __launch_bounds__(kMaxLanes, 2) void sum_row_parts(const SoftmaxGrad args, const Parts parts) {
  const Team team(args.rows);
  Window<T, kPacks> window(args, team, parts);
  await_inputs();
  const float sum = team.sum(window.sum_products());
  team.for_each(1, [&](int) { parts.sums[team.row * parts.count + blockIdx.y] = sum; });
}

template <class T, int kPacks>
__global__ __launch_bounds__(kMaxLanes, 2) void softmax_grad_rows(const SoftmaxGrad args, const Parts parts) {
  const Team team(args.rows);
  Window<T, kPacks> window(args, team, parts);
  await_inputs();
  float sum = 0;
  if (parts.sums) {
    team.for_each(parts.count, [&](int part) { sum += parts.sums[team.row * parts.count + part]; });
    if (args.out) window.move_to_end();
  } else {
    sum = window.sum_products();
  }
  const float front = team.sum(sum);
  if (args.front) team.for_each(args.copies, [&](int copy) { args.front.set(team.row * args.copies + copy, front); });
  if (args.out && team.active) window.write_backwards(front);
}

template <class T, int kPacks>
void launch_rows(Context& context, const SoftmaxGrad& args) {
  constexpr int V = kPackSize<T>;
  const int64_t span = args.valid_width + (args.width % V ? V - 1 : 0);
  const int lanes = Team::size_for(std::min<int64_t>(ceil_div(span, kPacks * V), args.nz ? kNzLanes : kMaxLanes));
  const int step = lanes * kPacks * V;
  const int64_t steps = std::max<int64_t>(ceil_div(span, step), 1);
  const int64_t parts_that_fit = int64_t{context.gpu().multiprocessors} * 2 * kMaxLanes / (args.rows * lanes);
  const int steps_in_part = ceil_div(steps, std::max<int>(std::min(parts_that_fit, steps / kFewestStepsInAPart), 1));

  Parts parts{static_cast<int>(ceil_div(steps, steps_in_part)), int64_t{steps_in_part} * step, nullptr,
              args.rows * args.width};
  Shape shape = Team::shape(args.rows, lanes);
  if constexpr (kPacks == kLongPacks) {
    if (parts.count > 1) {
      parts.sums = static_cast<float*>(context.scratch(args.rows * parts.count * sizeof(float)));
      shape.grid.y = parts.count;
      launch(context, shape, sum_row_parts<T, kPacks>, args, parts);
      if (!args.out) shape.grid.y = 1;
    }
  }
  launch(context, shape, softmax_grad_rows<T, kPacks>, args, parts);
}

}  // namespace

void run(Context& context, const SoftmaxGrad& args) {
  if (args.rows == 0) return;
  with_cuda_type(args.y.dtype, [&](auto type) {
    const bool is_short = args.valid_width * size_of(args.y.dtype) <= kShortRowBytes;
    is_short ? launch_rows<decltype(type), kShortPacks>(context, args)
             : launch_rows<decltype(type), kLongPacks>(context, args);
  });
}

}  // namespace moefuse::cuda
