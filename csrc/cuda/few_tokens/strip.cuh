// One warp multiplies a strip of 16 lines of weights by a batch, through a ring of stages that it has to itself.
#pragma once

#include "cuda/few_tokens/batches.cuh"
#include "cuda/mma.cuh"

namespace moefuse::cuda::few_tokens {

constexpr int kStrip = FewTokens::kStrip;
constexpr int kLineBytes = 256;  // of the depth, in a stage
constexpr int kFewestStages = 3, kMostStages = 8;

// A stage has the strip's lines, and then one for each token.
MOEFUSE_INLINE int stage_bytes(int tokens) { return (kStrip + tokens) * kLineBytes; }

// Line i of a strip is column `first + i * step` of the product, and line i + 8 is `gap` columns further.
struct Strip {
  int first, step, gap;
};

template <class T>
class StripProduct {
 public:
  __device__ StripProduct(const FewTokens::Projection& projection, Strip strip, const Batches& batches, int tokens,
                          bool inputs_by_token, int stages)
      : projection_(projection),
        strip_(strip),
        batches_(batches),
        tokens_(tokens),
        by_token_(inputs_by_token),
        stages_(stages) {
    extern __shared__ __align__(128) uint8_t rings[];
    ring_ = shared_address(rings) + threadIdx.x / kWarp * stages_ * stage_bytes(tokens);
  }

  // For each batch that has a bit in `batches`, calls finish(slot, top, bottom) for its slots. Lanes 4g to
  // 4g + 3 get the results of the lines g and g + 8, as rounded. The inputs are not read before `await()` has returned.
  template <class Await, class Finish>
  __device__ __forceinline__ void run(uint64_t batches, Await await, Finish finish) const {
    const Source first = source_at({batches});
    Source ahead = first;
    for (int i = 1; i < stages_; ++i, advance(ahead)) copy_weights(ahead);
    await();
    ahead = first;
    for (int i = 1; i < stages_; ++i, advance(ahead)) copy_inputs(ahead);

    for (Cursor at = {batches}; at.batches;) {
      const int batch = at.batch(), expert = batches_.bin[batch];
      const float top_bias = bias(expert, 0), bottom_bias = bias(expert, strip_.gap);
      float sums[4] = {};
      do {
        __syncwarp();
        copy_weights(ahead);
        copy_inputs(ahead);
        advance(ahead);
        wait_for_copies_up_to<kMostStages - 1>(stages_ - 1);
        __syncwarp();
        multiply(sums, stage_of(at));
        advance(at);
      } while (at.depth > 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int index = lane_index() % 4 * 2 + i;
        const auto pair = Pack<T, 2>::round({sums[i] + top_bias, sums[2 + i] + bottom_bias});
        if (index < batches_.size[batch]) finish(batches_.member[batch][index], pair[0], pair[1]);
      }
    }
  }

 private:
  static constexpr int kChunk = 16 / sizeof(T), kChunks = kLineBytes / 16, kDepth = kChunks * kChunk;
  static constexpr int kLinesAtOnce = kWarp / kChunks, kInputLanes = kWarp / FewTokens::kMostTokens;

  struct Cursor {
    uint64_t batches;  // that are left
    int depth = 0, stage = 0;

    __device__ int batch() const { return __ffsll(batches) - 1; }
  };

  // With the starts of this lane's lines.
  struct Source : Cursor {
    const T *weights = nullptr, *input = nullptr;
  };

  __device__ Source source_at(Cursor cursor) const {
    Source source = {cursor};
    if (!cursor.batches) return source;
    const Operand &weights = projection_.weights, &inputs = projection_.inputs;
    const int batch = cursor.batch(), line = lane_index() / kInputLanes;
    source.weights = static_cast<const T*>(weights.data) + batches_.bin[batch] * weights.group_stride +
                     (strip_.first + lane_index() / kChunks * strip_.step) * weights.outer_stride;
    if (line < batches_.size[batch]) {
      const int slot = batches_.member[batch][line];
      source.input =
          static_cast<const T*>(inputs.data) + (by_token_ ? batches_.token[slot] : slot) * inputs.outer_stride;
    }
    return source;
  }

  __device__ void advance(Source& source) const {
    advance(static_cast<Cursor&>(source));
    if (source.depth == 0) source = source_at(source);
  }

  __device__ void advance(Cursor& cursor) const {
    cursor.stage = cursor.stage + 1 < stages_ ? cursor.stage + 1 : 0;
    if ((cursor.depth += kDepth) < projection_.depth) return;
    cursor.depth = 0;
    cursor.batches &= cursor.batches - 1;
  }

  __device__ uint32_t stage_of(Cursor cursor) const { return ring_ + cursor.stage * stage_bytes(tokens_); }
  static __device__ int offset(int line, int chunk) { return line * kLineBytes + (chunk ^ line % 8) * 16; }

  __device__ float bias(int expert, int gap) const {
    const int column = strip_.first + lane_index() / 4 * strip_.step + gap;
    return projection_.bias ? load<T, 1>(projection_.bias, int64_t{expert} * projection_.columns + column)[0] : 0;
  }

  __device__ void copy_weights(const Source& at) const {
    if (!at.batches) return;
    const int top = lane_index() / kChunks, chunk = lane_index() % kChunks, depth = at.depth + chunk * kChunk;
#pragma unroll
    for (int line = 0; line < kStrip; line += kLinesAtOnce) {
      const int column = line % 8 * strip_.step + line / 8 * strip_.gap;
      copy_chunk(stage_of(at) + offset(top + line, chunk),
                 at.weights + depth + column * projection_.weights.outer_stride, depth < projection_.depth);
    }
  }

  // This completes a stage.
  __device__ void copy_inputs(const Source& at) const {
    if (at.input) {
#pragma unroll
      for (int first = 0; first < kChunks; first += kInputLanes) {
        const int chunk = first + lane_index() % kInputLanes, depth = at.depth + chunk * kChunk;
        copy_chunk(stage_of(at) + offset(kStrip + lane_index() / kInputLanes, chunk), at.input + depth,
                   depth < projection_.depth);
      }
    }
    commit_copies();
  }

  // Lines past the batch's size hold anything, and give sums that nobody reads.
  __device__ void multiply(float (&sums)[4], uint32_t stage) const {
    const int lane = lane_index(), input = kStrip + min(lane % 8, tokens_ - 1);
    uint32_t weights[kChunks / 2][4], inputs[kChunks / 4][4];
#pragma unroll
    for (int step = 0; step < kChunks / 2; ++step) {
      if (step % 2 == 0) load_matrices(inputs[step / 2], stage + offset(input, 2 * step + lane / 8));
      load_matrices(weights[step], stage + offset(lane % kStrip, 2 * step + lane / kStrip));
    }
#pragma unroll
    for (int step = 0; step < kChunks / 2; ++step)
      multiply_add<T>(sums, weights[step], inputs[step / 2][step % 2 * 2], inputs[step / 2][step % 2 * 2 + 1]);
  }

  const FewTokens::Projection& projection_;
  const Strip strip_;
  const Batches& batches_;
  const int tokens_;
  const bool by_token_;
  const int stages_;
  uint32_t ring_;
};

}  // namespace moefuse::cuda::few_tokens
