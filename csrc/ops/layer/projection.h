// One of the layer's two linear maps, with all that belongs to it.
#pragma once

#include "ops/layer/matrices.h"

namespace moefuse::ops {

// Forward multiplies rows by each matrix transposed; backward, which is dgrad, by the matrix as it is.
enum class Pass { kForward, kBackward };

// LoRA: the weights count as w + b a, with a [E, rank, in] and b [E, out, rank]. Both or neither are given.
struct Adapter {
  OptionalTensor a, b;

  int rank() const { return a ? a->size(1) : 0; }
};

struct Projection {
  Matrices w;
  Matrices up;  // If given, `w` holds the gates alone.
  OptionalTensor bias;
  Adapter lora;
  OptionalTensor cast, cast_scale;  // the weights in FP8 for this pass, if the caller has them; see `Fp8Weights`

  // `Layer` fills these in.
  int inputs = 0, outputs = 0;
  bool halves = false;  // whether the outputs are a gate half and an up half

  template <class Visit>
  void fields(const char* name, Visit&& visit) {
    w.fields(name, visit);
    visit(name, "_bias", bias);
    visit(name, "_lora_a", lora.a);
    visit(name, "_lora_b", lora.b);
    visit(name, "_cast", cast);
    visit(name, "_cast_scale", cast_scale);
  }

  int depth(Pass pass) const { return pass == Pass::kForward ? inputs : outputs; }
  int columns(Pass pass) const { return pass == Pass::kForward ? outputs : inputs; }
};

}  // namespace moefuse::ops
