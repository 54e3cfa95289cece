// LoRA's thin products, which take the time of reading their wide rows. A CTA has a slice of 512 columns, and an
// expert's rows or, if those are many, a piece of them. A second kernel adds up slices and pieces, in a fixed order.
#include <algorithm>

#include "cuda/low_rank/pass.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace low_rank {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kSlice = kWarps * kColumns;
constexpr int kLeastPiece = 384;  // rows; fewer would take longer to add up than to read
constexpr int kFinishThreads = 256, kFinishColumns = 128;

struct Partition {
  int piece;  // the most rows of one
  int slices;
  float* thin_terms;      // [slices, rows, rank]
  float* gradient_terms;  // [pieces, rank, width], for experts that have several

  // The pieces are numbered with gaps, so that an expert's do not depend on how the others' rows are divided.
  MOEFUSE_INLINE int first_piece(int group, int begin) const { return group + begin / piece; }
  __device__ int pieces(RowRange all) const { return ceil_div(all.end - all.begin, piece); }
};

__device__ RowRange rows_of(const Order& order, int group) {
  return {group, group > 0 ? int(order.ends[group - 1]) : 0, int(order.ends[group])};
}

template <class T, int kRank, bool kThin, bool kGradient>
struct Shared {
  typename Pass<T, kRank, kThin, kGradient>::Stage rings[kWarps][kStages];
  float4 terms[1 + kThin][kThin ? kWarps : 1][kRank / 8][kThin ? kWarp : 1];  // of `thin`, from each warp
};

constexpr int resident_ctas(int rank, bool both) { return rank > 16 ? 2 : both ? 3 : 4; }

template <class T, int kRank, bool kThin, bool kGradient>
__global__ __launch_bounds__(kThreads, resident_ctas(kRank, kThin&& kGradient)) void thin_products(
    const __grid_constant__ LowRank args, const Partition partition) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<T, kRank, kThin, kGradient>*>(memory);
  const Order& order = args.order;
  const int warp = uniform(threadIdx.x / kWarp), lane = lane_index(), piece = blockIdx.x, slice = blockIdx.y;
  await_inputs();
  int later_groups = 0;
  for (int group = 1 + lane; group < order.experts; group += kWarp)
    later_groups += partition.first_piece(group, order.ends[group - 1]) <= piece;
  if (!well_formed(order.ends, order.experts, order.rows)) return;
  const RowRange all = rows_of(order, sum_lanes(later_groups));
  const int turn = piece - partition.first_piece(all.group, all.begin), pieces = partition.pieces(all);
  if (turn >= pieces) return;
  const auto edge = [&](int64_t at) { return all.begin + int(at * (all.end - all.begin) / pieces); };
  const RowRange own = {all.group, edge(turn), edge(turn + 1)};

  Pass<T, kRank, kThin, kGradient> pass(args, own, slice * kSlice + warp * kColumns, shared.rings[warp]);
  pass.run([&](int first, const auto& sums) {
    auto& terms = shared.terms[(first - own.begin) / kRows % 2];
#pragma unroll
    for (int i = 0; i < kRank / 8; ++i) terms[warp][i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    __syncthreads();
    if (8 * warp >= args.rank) return;
    float4 sum = terms[0][warp][lane];
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      const float4 term = terms[other][warp][lane];
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    const int row = first + lane / 4;
    float* to = partition.thin_terms + (int64_t{slice} * order.rows + row) * args.rank + 8 * warp + lane % 4 * 2;
    store_if(row < own.end, to, Pack<float, 2>{sum.x, sum.y});
    store_if(row + 8 < own.end, to + 8 * args.rank, Pack<float, 2>{sum.z, sum.w});
  });
  if (!kGradient) return;
  Factor to = args.gradient;
  if (pieces > 1) to = {{partition.gradient_terms}, int64_t{args.rank} * args.width, args.width, 1};
  pass.write_gradient(to, pieces > 1 ? piece : own.group);
}

// A thread has four values.
__device__ void finish_thin(const LowRank& args, const Partition& partition, int block) {
  const Order& order = args.order;
  const int64_t first = 4 * (int64_t{block} * kFinishThreads + threadIdx.x), size = int64_t{order.rows} * args.rank;
  const int64_t covered = well_formed(order.ends, order.experts, order.rows) ? order.ends[order.experts - 1] : 0;
  if (first >= size) return;
  float sums[4] = {};
#pragma unroll 4
  for (int slice = 0; slice < (first < covered * args.rank ? partition.slices : 0); ++slice) {
    const auto term = load<float, 4>(partition.thin_terms, slice * size + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += term[i];
  }
  Floats{args.thin, args.dtype}.write(first, sums);
}

// For an expert with no piece, or with several.
__device__ void finish_gradient(const LowRank& args, const Partition& partition, int block) {
  const Order& order = args.order;
  const int across = ceil_div(args.width, kFinishColumns), group = block / across;
  const bool good = well_formed(order.ends, order.experts, order.rows);
  const RowRange all = good ? rows_of(order, group) : RowRange{group, 0, 0};
  const int pieces = partition.pieces(all), column = block % across * kFinishColumns + threadIdx.x % kFinishColumns;
  if (pieces == 1 || column >= args.width) return;
  const int64_t size = int64_t{args.rank} * args.width;
  const float* terms = partition.gradient_terms + partition.first_piece(group, all.begin) * size + column;
  for (int rank = threadIdx.x / kFinishColumns; rank < args.rank; rank += kFinishThreads / kFinishColumns) {
    float sum = good ? 0.f : __int_as_float(0x7fffffff);
#pragma unroll 4
    for (int piece = 0; piece < pieces; ++piece) sum += terms[piece * size + int64_t{rank} * args.width];
    args.gradient.values.set(args.gradient.index(group, rank, column), sum);
  }
}

__global__ __launch_bounds__(kFinishThreads) void finish_thin_products(const __grid_constant__ LowRank args,
                                                                       const Partition partition, int thin_blocks) {
  await_inputs();
  blockIdx.x < thin_blocks ? finish_thin(args, partition, blockIdx.x)
                           : finish_gradient(args, partition, blockIdx.x - thin_blocks);
}

template <class T, int kRank, bool kThin, bool kGradient>
void launch_pass(Context& context, dim3 grid, const LowRank& args, const Partition& partition) {
  launch(context, {grid, kThreads, sizeof(Shared<T, kRank, kThin, kGradient>)},
         thin_products<T, kRank, kThin, kGradient>, args, partition);
}

template <class T, int kRank>
auto launcher(const LowRank& args) {
  return !args.partner ? launch_pass<T, kRank, true, false>
         : args.thin   ? launch_pass<T, kRank, true, true>
                       : launch_pass<T, kRank, false, true>;
}

bool suits(const LowRank& args) {
  return size_of(args.dtype) == 2 && size_of(args.factor.values.dtype) <= 4 && args.rank % 8 == 0 &&
         within(args.rank - 1, 32) && args.width > 0 && args.width % 8 == 0 &&
         aligned_rows(args.wide.data, args.wide.outer_stride) && args.wide.outer_stride >> 31 == 0 &&
         args.factor.has_short_offsets(args.rank, args.width) && args.order.rows > 0 && args.order.experts > 0;
}

}  // namespace
}  // namespace low_rank

bool try_run(Context& context, const LowRank& args) {
  using namespace low_rank;
  const Order& order = args.order;
  if (!suits(args)) return false;

  // If the rows were even, pieces of this size would fill four fifths of the GPU.
  const int slices = ceil_div(args.width, kSlice);
  const int64_t even = int64_t{order.rows} * slices * 10 /
                       (8 * resident_ctas(args.rank, args.thin && args.partner) * context.gpu().multiprocessors);
  Partition partition = {int(std::clamp<int64_t>(even, kLeastPiece, 1 << 30)), slices};
  const int pieces = partition.first_piece(order.experts, order.rows);
  const auto scratch = [&](int64_t rows) {
    return static_cast<float*>(context.scratch(rows * args.rank * sizeof(float)));
  };
  if (args.thin) partition.thin_terms = scratch(int64_t{slices} * order.rows);
  if (args.partner && order.rows > partition.piece) partition.gradient_terms = scratch(int64_t{pieces} * args.width);

  with_half_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    (args.rank <= 16 ? launcher<T, 16>(args) : launcher<T, 32>(args))(context, dim3(pieces, slices), args, partition);
  });
  const int thin_blocks = args.thin ? ceil_div(int64_t{order.rows} * args.rank, int64_t{4 * kFinishThreads}) : 0;
  const int gradient_blocks = args.partner ? order.experts * ceil_div(args.width, kFinishColumns) : 0;
  launch(context, {dim3(thin_blocks + gradient_blocks), kFinishThreads}, finish_thin_products, args, partition,
         thin_blocks);
  return true;
}

}  // namespace moefuse::cuda
