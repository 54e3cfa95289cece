// The instructions that every GPU from 8.0 on has for feeding and running its tensor cores.
#pragma once

#include "cuda/warp.cuh"

namespace moefuse::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a 16-byte copy to shared memory, of zeros unless `real`. Only then is `from` read.
__device__ __forceinline__ void copy_chunk(uint32_t to, const void* from, bool real) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(to),
      "l"(from), "r"(int{real})
      : "memory");
}

// The same for four bytes.
__device__ __forceinline__ void copy_word(uint32_t to, const void* from, bool real) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(to),
               "l"(from), "r"(int{real})
               : "memory");
}

// A 16-byte copy of `bytes` from 0 to 16 and then zeros.
__device__ __forceinline__ void copy_chunk_start(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Starts a copy of 16, 8 or 4 bytes to shared memory, or leaves it alone.
template <class Packed>
__device__ __forceinline__ void copy_chunk_if(bool condition, uint32_t to, const Packed* from) {
  if constexpr (sizeof(Packed) == 16) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
                 "l"(from), "r"(int{condition})
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3; }" ::"r"(to),
                 "l"(from), "r"(int{condition}), "n"(sizeof(Packed))
                 : "memory");
  }
}

// Makes one batch of the copies that this thread has started since the last.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's batches, but for the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same, for a number that is known only at run time.
template <int kMost>
__device__ __forceinline__ void wait_for_copies_up_to(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies_up_to<kMost - 1>(pending);
  }
  wait_for_copies<kMost>();
}

// Waits for all of this thread's copies, in a batch or not.
__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#define MOEFUSE_LDMATRIX(order)                                                              \
  if constexpr (kCount == 4) {                                                               \
    asm volatile("ldmatrix.sync.aligned.x4" order ".m8n8.shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
                 : "r"(address)                                                              \
                 : "memory");                                                                \
  } else if constexpr (kCount == 2) {                                                        \
    asm volatile("ldmatrix.sync.aligned.x2" order ".m8n8.shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(words[0]), "=r"(words[1])                                            \
                 : "r"(address)                                                              \
                 : "memory");                                                                \
  } else {                                                                                   \
    static_assert(kCount == 1, "ldmatrix reads 1, 2 or 4 matrices");                         \
    asm volatile("ldmatrix.sync.aligned.x1" order ".m8n8.shared.b16 {%0}, [%1];"             \
                 : "=r"(words[0])                                                            \
                 : "r"(address)                                                              \
                 : "memory");                                                                \
  }

// A warp reads matrices of 8 lines by 16 bytes, each into one register. Lane l names line l % 8 of matrix l / 8. Lane
// 4g + t gets bytes 4t to 4t + 3 of line g or, if kTransposed, bytes 2g and 2g + 1 of lines 2t and 2t + 1.
template <bool kTransposed = false, int kCount>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[kCount], uint32_t address) {
  if constexpr (kTransposed) {
    MOEFUSE_LDMATRIX(".trans")
  } else {
    MOEFUSE_LDMATRIX("")
  }
}

#undef MOEFUSE_LDMATRIX

#define MOEFUSE_MMA(form, kind)                                                                            \
  asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// A warp adds a x b to 16 x 8 sums, over 32 bytes of depth. T is BFloat16, Float16, float (as tf32) or int8_t (with int
// sums). Lane 4g + t has columns 2t and 2t + 1 of row g in sums[0] and sums[1], and of row g + 8 in the others. Of the
// depth's first 16 bytes it has 4t to 4t + 3: row g in a[0], row g + 8 in a[1], column g in b0. The second 16 follow.
template <class T, class Sum>
__device__ __forceinline__ void multiply_add(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    MOEFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, Float16>) {
    MOEFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, float>) {
    MOEFUSE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(std::is_same_v<T, int8_t>, "the tensor cores do not take this type");
    MOEFUSE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
}

#undef MOEFUSE_MMA

#define MOEFUSE_MMA(form)                                                                      \
  asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                    \
               : "r"(a[0]), "r"(a[1]), "r"(b))

// The same over 16 bytes of depth, for the 16-bit types.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    MOEFUSE_MMA("m16n8k8.row.col.f32.bf16.bf16.f32");
  } else {
    static_assert(std::is_same_v<T, Float16>, "only 16-bit types have the short instruction");
    MOEFUSE_MMA("m16n8k8.row.col.f32.f16.f16.f32");
  }
}

#undef MOEFUSE_MMA

}  // namespace moefuse::cuda
