// The list of epilogues. Every back end for float operands is compiled for each one in it.
#pragma once

#include <variant>

#include "common/epilogue/accumulate.h"
#include "common/epilogue/activate.h"
#include "common/epilogue/activate_grad.h"
#include "common/epilogue/addmm.h"
#include "common/epilogue/finalize.h"
#include "common/epilogue/store.h"

namespace moefuse {

using AnyEpilogue = std::variant<Store, Accumulate, Addmm, Activate, ActivateGrad, Finalize>;

// Calls `body` with the epilogue that `any` holds, as std::visit does on the host alone.
template <size_t kIndex = 0, class Body, class... Epilogues>
MOEFUSE_INLINE void with_epilogue(const std::variant<Epilogues...>& any, Body&& body) {
  if (const auto* epilogue = std::get_if<kIndex>(&any)) return body(*epilogue);
  if constexpr (kIndex + 1 < sizeof...(Epilogues)) with_epilogue<kIndex + 1>(any, body);
}

// Whether it takes the fp32 sums unrounded.
template <class Epilogue>
constexpr bool kTakesSums = sizeof(typename Epilogue::template Op<BFloat16>::Value) == sizeof(float);

// Whether it writes a `DenseResult`, named `out`. Only such an epilogue serves every layout of A and of the result.
template <class Epilogue, class = void>
constexpr bool kWritesDensely = false;
template <class Epilogue>
constexpr bool kWritesDensely<Epilogue, std::enable_if_t<std::is_same_v<decltype(Epilogue::out), DenseResult>>> = true;

template <class Epilogue>
MOEFUSE_INLINE bool transposes([[maybe_unused]] const Epilogue& epilogue) {
  if constexpr (kWritesDensely<Epilogue>) {
    return epilogue.out.transposed();
  } else {
    return false;
  }
}

// Whether the epilogue can take as many columns at a time as fill 16 bytes.
template <class... Epilogues>
bool takes_whole_chunks(const std::variant<Epilogues...>& any) {
  return std::visit(
      [](const auto& each) { return each.takes_packs_of(kTakesSums<std::decay_t<decltype(each)>> ? 4 : 8); }, any);
}

}  // namespace moefuse
