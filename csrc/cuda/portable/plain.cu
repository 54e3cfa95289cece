// The GEMM without tensor cores. A CTA takes a tile of 128 x 128, and each thread 8 x 8 of it, in fp32 arithmetic.
#include "cuda/portable/finish_rows.cuh"
#include "cuda/portable/gemm.h"

namespace moefuse::cuda::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kSlabs = 2;
constexpr int kSide = kSlabs * kSlab;
constexpr int kDepth = 16;
constexpr int kRun = 4;  // A thread has two runs of rows and two of columns, one in each half of the tile.
constexpr int kThreadsAcross = kSlab / kRun;

static_assert(kSide == kTileRows, "one loader serves both operands");

using Panel = float[kDepth][kSide + kRun];
using Sums = float[2 * kRun][2 * kRun];

union alignas(16) Shared {
  Panel operands[2];
  float results[kSlab][kSide];  // half of the tile's rows
};

// Fills a panel with element(outer, depth), neighbouring threads going along the operand's contiguous axis.
template <class Element>
__device__ void load_panel(Panel& panel, const Operand& operand, Element element) {
  const bool along_depth = operand.depth_stride == 1;
#pragma unroll 4
  for (int i = threadIdx.x; i < kDepth * kSide; i += kThreads) {
    const int outer = along_depth ? i / kDepth : i % kSide, depth = along_depth ? i % kDepth : i / kSide;
    panel[depth][outer] = element(outer, depth);
  }
}

template <class T>
__device__ float read(const Operand& operand, int group, int outer, int depth, int64_t gap = 0) {
  const int64_t index = group * operand.group_stride + outer * operand.outer_stride + depth * operand.depth_stride;
  return load<T, 1>(advance<const char>(operand.data, gap), index)[0];
}

__device__ int place(int thread, int i) { return i / kRun * kSlab + thread * kRun + i % kRun; }

template <class R>
__device__ void multiply_panels(const Shared& shared, R (&sums)[2 * kRun][2 * kRun]) {
  __syncthreads();
#pragma unroll 4
  for (int depth = 0; depth < kDepth; ++depth) {
    R a[2 * kRun], b[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      a[i] = shared.operands[0][depth][place(threadIdx.x / kThreadsAcross, i)];
      b[i] = shared.operands[1][depth][place(threadIdx.x % kThreadsAcross, i)];
    }
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kRun; ++j) sums[i][j] += a[i] * b[j];
    }
  }
  __syncthreads();
}

// Each block is summed from zero: one chain through the whole depth would have several times the error.
__device__ void add_block(const Shared& shared, Sums& sums) {
  Sums block = {};
  multiply_panels(shared, block);
#pragma unroll
  for (int i = 0; i < 4 * kRun * kRun; ++i)
    sums[i / (2 * kRun)][i % (2 * kRun)] += block[i / (2 * kRun)][i % (2 * kRun)];
}

__device__ void add_block(const Shared& shared, double (&sums)[2 * kRun][2 * kRun]) { multiply_panels(shared, sums); }

// Adds to the sums over the product's own depth, which is part 0, or over an extension.
template <class T>
__device__ void multiply_part(Shared& shared, const Product& product, const Tile& tile, int part, Sums& sums) {
  const bool extends = part > 0;
  const Extension& extension = product.extensions[max(part - 1, 0)];
  const Operand &left = extends ? extension.a : product.a, &right = extends ? extension.b : product.b;
  const int end = extends ? extension.depth : tile.depth_end;
  for (int depth0 = tile.depth_begin; depth0 < end; depth0 += min(kDepth, end - depth0)) {
    load_panel(shared.operands[0], left, [&](int outer, int inner) {
      if (outer >= tile.row_end - tile.row0 || inner >= end - depth0) return 0.f;
      int row = tile.row0 + outer, depth = depth0 + inner;
      if (product.gather.index && !extends) {
        const int source = product.gather.index[product.split == Split::kRows ? row : depth];
        if (!within(source, product.gather.size)) return 0.f;
        product.split == Split::kRows ? row = source : depth = source;
      }
      return read<T>(left, tile.group, row, depth);
    });
    load_panel(shared.operands[1], right, [&](int outer, int inner) {
      const int column = product.columns.stored(tile.column0 + outer);
      if (column >= product.columns.count || inner >= end - depth0) return 0.f;
      const bool apart = !extends && product.columns.is_up(tile.column0 + outer);
      return read<T>(right, tile.group, column, depth0 + inner, apart ? product.up_gap() : 0);
    });
    add_block(shared, sums);
  }
}

template <class T>
__device__ void multiply_tile(Shared& shared, const Product& product, const Tile& tile, Sums& sums) {
  const int parts = tile.group < product.groups ? 1 + Product::kExtensions : 1;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) multiply_part<T>(shared, product, tile, part, sums);
}

template <class T>
__device__ void multiply_tile(Shared& shared, const QuantizedProduct& product, const Tile& tile, Sums& sums) {
  const auto add_products = [&](auto& totals) {
    for (int depth0 = 0; depth0 < tile.depth_end; depth0 += kDepth) {
      load_panel(shared.operands[0], product.a, [&](int outer, int inner) {
        const int row = tile.row0 + outer, depth = depth0 + inner;
        return row < tile.row_end && depth < tile.depth_end ? product.input<T, float>(row, depth) : 0.f;
      });
      load_panel(shared.operands[1], {nullptr, 0, 0, product.transposed}, [&](int outer, int inner) {
        const int column = tile.column0 + outer, depth = depth0 + inner;
        return column < product.columns.count && depth < tile.depth_end
                   ? product.weight<float>(tile.group, depth, column)
                   : 0.f;
      });
      add_block(shared, totals);
    }
  };
  if (!product.integer) return add_products(sums);
  double exact[2 * kRun][2 * kRun] = {};  // Sums of integers outgrow fp32.
  add_products(exact);
#pragma unroll
  for (int i = 0; i < 4 * kRun * kRun; ++i)
    sums[i / (2 * kRun)][i % (2 * kRun)] = exact[i / (2 * kRun)][i % (2 * kRun)];
}

template <class T, class AnyProduct, class Epilogue>
__global__ __launch_bounds__(kThreads, 1) void plain_gemm(const __grid_constant__ AnyProduct product,
                                                          const __grid_constant__ Tiling tiling,
                                                          const __grid_constant__ Epilogue epilogue) {
  __shared__ Shared shared;
  await_inputs();
  const typename Epilogue::template Op<T> op(epilogue);
  Scheduler scheduler(product, tiling);

  for (int index = blockIdx.x;; index += gridDim.x) {
    const Tile tile = scheduler.find(index / 2, index % 2);
    if (tile.done()) return;
    if (!tile.has_rows_from(0)) continue;
    Sums sums = {};
    multiply_tile<T>(shared, product, tile, sums);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kRun; ++j) {
          shared.results[place(threadIdx.x / kThreadsAcross, i)][place(threadIdx.x % kThreadsAcross, j)] =
              half == 0 ? sums[i][j] : sums[kRun + i][j];
        }
      }
      __syncthreads();
      finish_rows<T>(shared.results, product, tile, tile.row0 + half * kSlab, op);
      __syncthreads();
    }
  }
}

template <class AnyProduct, class Epilogue>
void launch_plainly(Context& context, const AnyProduct& product, const Epilogue& epilogue) {
  // Plenty of CTAs let the hardware balance the tiles; a limit keeps each one's look at the groups worth its while.
  const Tiling tiling(product, kTileRows, kSlabs);
  const int64_t ctas = std::min<int64_t>(tiling.most_tiles(product), 16 * context.gpu().multiprocessors);
  const Shape shape = {dim3(ctas), kThreads};
  with_cuda_type(product.dtype, [&](auto type) {
    launch(context, shape, plain_gemm<decltype(type), AnyProduct, Epilogue>, product, tiling, epilogue);
  });
}

}  // namespace

void multiply_plainly(Context& context, const Product& product, const AnyEpilogue& any) {
  std::visit([&](const auto& epilogue) { launch_plainly(context, product, epilogue); }, any);
}

#ifndef MOEFUSE_ACTIVATION
void multiply_plainly(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& any) {
  std::visit([&](const auto& epilogue) { launch_plainly(context, product, epilogue); }, any);
}
#endif

}  // namespace moefuse::cuda::portable
