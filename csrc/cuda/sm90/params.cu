// The host's decisions for one launch: tensor maps, tile width, grid, and how tiles are dealt.
#include "common/overrides.h"
#include "cuda/sm90/gemm.h"
#include "cuda/sm90/params.cuh"
#include "cuda/sm90/tensor_map.cuh"

namespace moefuse::cuda::sm90 {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int kWarmBytes = 64 * 1024;  // about what memory delivers to one multiprocessor in the time to be bridged

int64_t line_stride(const Operand& operand) {
  return major_of(operand) == Major::kDepth ? operand.outer_stride : operand.depth_stride;
}

bool can_load(const Operand& operand) {
  return (operand.depth_stride == 1 || operand.outer_stride == 1) && aligned_rows(operand.data, line_stride(operand)) &&
         operand.group_stride % kChunk == 0;
}

// An extension passes through the same stages and instructions as the operands, so it must lie as they do.
bool can_extend(const Product& product) {
  return std::all_of(std::begin(product.extensions), std::end(product.extensions), [&](const Extension& extension) {
    const auto& [depth, a, b] = extension;
    return depth == 0 || (can_load(a) && can_load(b) && major_of(a) == Major::kDepth &&
                          major_of(product.a) == Major::kDepth && major_of(b) == major_of(product.b));
  });
}

// A map is a stack of layers, from which TMA copies slabs and reads zeros wherever a slab sticks out.
//
// Ordinarily a layer is one group's matrix. With `windows`, layer i is the 64 lines from line i on. A slab that starts
// p lines above such a layer holds p lines of zeros and then the first lines of a group, wherever that group begins.
CUtensorMap make_map(const Operand& operand, int outer, int depth, int groups, bool windows) {
  const bool by_depth = major_of(operand) == Major::kDepth;
  const int64_t stride = line_stride(operand) * kElementBytes, width = by_depth ? depth : outer,
                lines = by_depth ? outer : depth;
  return tensor_map<3>(operand.data, kElementBytes, {width, windows ? kSlab : lines, windows ? lines : groups},
                       {stride, groups > 1 ? operand.group_stride * kElementBytes : stride}, {kSlab, kSlab}, true);
}

Product as_if_decoded(const PackedProduct& packed) {
  Product product = packed.product;
  const int64_t line = packed.w.columns;
  product.b = {nullptr, 0, packed.backward ? 1 : line, packed.backward ? line : 1};
  return product;
}

// So few that the time goes to reading B.
bool has_few_rows(const Product& product) {
  return product.split == Split::kRows && product.rows <= int64_t{product.groups} * 16;
}

// The large tile moves the least data for its arithmetic. The small one is better only where large ones would leave
// half of the multiprocessors idle.
Tiling choose_tiling(const Product& product, int widest, int multiprocessors) {
  const Tiling large(product, kTileRows, widest), small(product, kTileRows / 2, kMaxSlabs / 2);
  if (const int forced = overrides().slabs) return forced == small.slabs ? small : large;
  return large.most_tiles(product) <= multiprocessors / 2 ? small : large;
}

// Tickets even out unequal tiles and multiprocessors that other kernels hold, for the price of clearing a counter.
bool choose_tickets(const Product& product, int64_t pairs, int clusters) {
  if (const int forced = overrides().tickets; forced >= 0) return forced;
  return pairs > 2 * clusters && !has_few_rows(product);
}

// All but the maps of the product's own operands.
Launch prepare_tiles(Context& context, const Product& product, int widest) {
  Params params{};
  params.product = product;
  params.tiling = choose_tiling(product, widest, context.gpu().multiprocessors);
  params.loads = product.depth > 0 && product.groups > 0;
  for (int i = 0; i < Product::kExtensions && product.groups > 0; ++i) {
    const auto& [depth, a, b] = product.extensions[i];
    if (depth == 0) continue;
    params.a[1 + i] = make_map(a, product.rows, depth, 1, false);
    params.b[1 + i] = make_map(b, product.columns.count, depth, product.groups, false);
  }

  // Each group may leave one tile without a partner.
  const int64_t tiles = params.tiling.most_tiles(product), pairs = std::min(tiles, tiles / 2 + product.groups + 1);
  const int clusters = std::min<int64_t>(pairs, context.gpu().multiprocessors / kClusterSize);
  if (choose_tickets(product, pairs, clusters)) params.tickets = context.counter();

  params.streams_b = has_few_rows(product);
  params.starts_early = product.ends_settled && params.loads && !params.tickets;
  return {params, {dim3(clusters * kClusterSize), kThreads, sizeof(Shared)}};
}

}  // namespace

bool can_load(const Product& product) {
  if (!can_extend(product)) return false;
  if (product.depth == 0) return true;
  if (!can_load(product.a) || !can_load(product.b) || !aligned_rows(product.b_up, 0)) return false;
  if (!product.gather.index) return true;
  if (product.gather.size * line_stride(product.a) / kChunk >> 32) return false;  // The gather's offsets have 32 bits.
  if (product.split == Split::kRows) return major_of(product.a) == Major::kDepth && product.depth % kChunk == 0;
  return major_of(product.a) == Major::kOuter && major_of(product.b) == Major::kOuter && product.rows % kChunk == 0;
}

Launch prepare(Context& context, const Product& product, int widest) {
  const bool by_depth = product.split == Split::kDepth;
  const bool a_outer = major_of(product.a) == Major::kOuter, b_outer = major_of(product.b) == Major::kOuter;
  const bool windows = by_depth && a_outer && b_outer;
  Launch launch = prepare_tiles(context, product, widest);
  Params& params = launch.params;
  params.tiling.align_start = by_depth ? !windows : a_outer;
  if (params.loads) {
    if (!product.gather.index)
      params.a[0] =
          make_map(product.a, product.rows, product.depth, product.split == Split::kNone ? product.groups : 1, windows);
    const int columns = product.columns.count / (product.b_up ? 2 : 1);
    Operand b = product.b;
    params.b[0] = make_map(b, columns, product.depth, by_depth ? 1 : product.groups, windows);
    if ((b.data = product.b_up)) params.b_up = make_map(b, columns, product.depth, product.groups, false);
  }
  if (product.forecast.count > 0 && product.b.group_stride == int64_t{product.depth} * product.columns.count)
    params.warm_bytes = product.b_up ? 0 : kWarmBytes;
  return launch;
}

// A thread loads the scales of its 64 weights at once.
bool can_load(const PackedProduct& packed) {
  const PackedMatrices& w = packed.w;
  const int shift = w.column_shift();
  return w.groups > 0 && w.rows > 0 && w.columns > 0 && w.columns % kSlab == 0 && !w.zeros && w.has_scales_in_words() &&
         w.row_shift() >= 0 && shift >= (w.bits == 8 ? 5 : 4) && (kSlab >> shift) * w.scale_type.bytes <= 8 &&
         can_load(as_if_decoded(packed));
}

Launch prepare(Context& context, const PackedProduct& packed, int widest) {
  const Product& product = packed.product;
  const PackedMatrices& w = packed.w;
  Launch launch = prepare_tiles(context, product, widest);
  Params& params = launch.params;
  if (!product.gather.index) params.a[0] = make_map(product.a, product.rows, product.depth, 1, false);
  const int64_t line = w.line_bytes;
  params.b[0] =
      tensor_map<3>(w.codes, 1, {line, w.rows, w.groups}, {line, line * w.rows}, dim3(kSlab / 8 * w.bits, kSlab), true);
  params.code_bits = w.bits;
  launch.shape.threads.x += kDecoderWarps * kWarp;
  params.streams_b = false;  // Each line of L2 serves several blocks.
  return launch;
}

Launch prepare(Context& context, const Fp8Product& fp8, int widest) {
  const Product& pairs = fp8.pairs;
  if (pairs.split == Split::kRows) return prepare(context, pairs, widest);
  Launch launch = prepare_tiles(context, pairs, widest);
  launch.params.a[0] = make_map(pairs.a, pairs.rows, kBlockDepth, pairs.depth / kBlockDepth, false);
  launch.params.b[0] = make_map(pairs.b, pairs.columns.count, kBlockDepth, pairs.depth / kBlockDepth, false);
  return launch;
}

void run(Context& context, const Fp8Product& product, const AnyEpilogue& epilogue) {
  if (product.pairs.is_empty()) return;
  if (!takes_whole_chunks(epilogue) || !can_load(product.pairs))
    throw std::invalid_argument(
        "precision='fp8' needs adapters whose rank is a multiple of 8, and tensors below 64 GB");
  with_half_type(product.pairs.dtype, [&](auto type) { multiply<decltype(type)>(context, product, epilogue); });
}

}  // namespace moefuse::cuda::sm90
