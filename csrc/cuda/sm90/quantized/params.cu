// The host's decisions for one launch: the layout of a stage, tensor maps, the order of the tiles, and the grid.
#include "cuda/sm90/quantized/params.cuh"
#include "cuda/sm90/tensor_map.cuh"

namespace moefuse::cuda::sm90::quantized {
namespace {

// Lines are as long as the block, a panel and the swizzle allow.
WeightTile lay_out_weights(const QuantizedProduct& product, int block_depth) {
  const int bytes = (product.transposed ? block_depth : kTileColumns) * product.w.bits / 8;
  const int line_shift = std::min(__builtin_ctz(std::min(bytes, kLineBytes)), product.w.panel_shift);
  return {product.transposed ? kTileColumns : block_depth, line_shift, bytes >> line_shift};
}

// The most spans whose factors one block needs.
int spans_in_stage(const QuantizedProduct& product, int lines) {
  if (scales_last(product)) return 0;
  const int span = product.w.span;
  const bool straddles = product.transposed && lines % span != 0 && span % lines != 0;
  return std::min(ceil_div(lines, span) + straddles, product.w.spans);
}

void lay_out_stages(Params& params) {
  const QuantizedProduct& product = params.product;
  params.lines = lines_in_stage(input_bytes(product), product.w.bits, product.transposed);
  const int depth = params.block_depth = params.lines * kLineBytes / input_bytes(product);
  params.blocks = ceil_div(product.depth, depth);
  const WeightTile tile = params.weights = lay_out_weights(product, depth);
  params.next_block = product.transposed ? Spot{0, depth * product.w.bits / 8} : Spot{depth, 0};
  params.second_half = tile.pieces > 1 ? Spot{0, tile.pieces / 2 << tile.line_shift} : Spot{tile.lines / 2, 0};
  params.spans = spans_in_stage(product, tile.lines);
  params.span_width = product.transposed ? depth : kTileColumns;
  params.one_scale_per_line = !product.w.offset && spans_are_whole_lines(product);

  const int factor_bytes = params.spans * params.span_width * sizeof(float);
  params.weights_start = params.lines * params.tiling.rows * kLineBytes;
  params.scales_start = params.weights_start + tile.pieces * tile.piece_bytes();
  params.offsets_start = params.scales_start + factor_bytes;
  params.stage_bytes = round_up(params.offsets_start + factor_bytes, alignof(Slab));
  params.stages = std::min(kRingBytes / params.stage_bytes, kMostStages);
}

void make_maps(Params& params) {
  const QuantizedProduct& product = params.product;
  const QuantizedWeights& w = product.w;
  if (!product.gather.index) {
    const int64_t stride = product.a.outer_stride * input_bytes(product);
    params.a = tensor_map<4>(product.a.data, 1, {int64_t{product.depth} * input_bytes(product), product.rows, 1, 1},
                             {stride, stride, stride}, dim3(kLineBytes, params.tiling.rows / kBoxes), true);
  }
  const int64_t bytes = ceil_div(int64_t{w.width} * w.bits, 8), panel = int64_t{1} << w.panel_shift;
  const WeightTile& tile = params.weights;
  const dim3 half(1 << tile.line_shift, tile.lines - params.second_half.line, std::max(tile.pieces / 2, 1));
  params.w = tensor_map<4>(w.data, 1, {std::min(bytes, panel), w.height, ceil_div(bytes, panel), product.groups},
                           {w.line_stride, w.panel_stride, w.group_stride}, half, true);

  const auto map_of = [&](const float* factors) {
    const int64_t stride = w.width * sizeof(float);
    return tensor_map<4>(factors, sizeof(float), {w.width, w.spans, 1, product.groups},
                         {stride, stride, stride * w.spans}, dim3(params.span_width, params.spans), false);
  };
  if (params.spans > 0 && w.scale) params.scale = map_of(w.scale);
  if (params.spans > 0 && w.offset) params.offset = map_of(w.offset);
}

}  // namespace

bool can_load(const QuantizedProduct& product) {
  if (product.w.width % 4 != 0) return false;  // the factors' lines
  if (!product.gather.index) return true;
  const int64_t chunks = product.gather.size * product.a.outer_stride * input_bytes(product) / 16;
  return product.depth * input_bytes(product) % 16 == 0 && chunks >> 32 == 0;  // The gather's offsets have 32 bits.
}

Launch prepare(Context& context, const QuantizedProduct& product, int most_rows) {
  Params params{};
  params.product = product;
  // With few rows, low tiles leave room for more weights in flight. Few groups that expect 40 get over 64.
  params.tiling = Tiling(product, product.expected_rows <= 40 ? kLowRows : most_rows, kMaxSlabs);
  params.eviction = product.expected_rows <= kTileRows ? Eviction::kFirst : Eviction::kNormal;  // They are read once.
  lay_out_stages(params);
  make_maps(params);
  const int clusters =
      std::min<int64_t>(params.tiling.most_tiles(product), context.gpu().multiprocessors / kClusterSize);
  if (product.expected_rows > kTileRows) params.tickets = context.counter();
  return {params, {dim3(clusters * kClusterSize), kThreads, sizeof(Shared)}};
}

void multiply(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  (product.integer      ? scales_last(product) ? multiply_integers : multiply_spans
   : product.transposed ? multiply_transposed
                        : multiply_halves)(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
