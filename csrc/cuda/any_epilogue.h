// An epilogue that a kernel chooses at run time, so that its main loops are compiled once for all of them.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda {

struct AnyEpilogue {
  enum class Kind : int { kFinalize, kStore, kActivate, kActivateGrad, kAddmm } kind;
  union {
    Finalize finalize;
    Store store;
    Activate activate;
    ActivateGrad activate_grad;
    Addmm addmm;
  };

  AnyEpilogue(const Finalize& epilogue) : kind(Kind::kFinalize), finalize(epilogue) {}
  AnyEpilogue(const Store& epilogue) : kind(Kind::kStore), store(epilogue) {}
  AnyEpilogue(const Activate& epilogue) : kind(Kind::kActivate), activate(epilogue) {}
  AnyEpilogue(const ActivateGrad& epilogue) : kind(Kind::kActivateGrad), activate_grad(epilogue) {}
  AnyEpilogue(const Addmm& epilogue) : kind(Kind::kAddmm), addmm(epilogue) {}
};

}  // namespace moefuse::cuda
