// What a launcher needs from its caller. This header is free of CUDA's, so that host code can include it.
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace moefuse::cuda {

constexpr int kLeastSharedBytes = 99 * 1024;  // that a supported GPU gives a CTA

// What the kernels may count on. `Overrides` can make that less than the GPU has.
struct Gpu {
  int multiprocessors;
  int capability;    // 90 for 9.0
  int shared_bytes;  // the most that a CTA may have; a multiprocessor has 1 KB more, and each CTA costs that much extra
  double memory_bytes_per_second;

  // Whether it is a Hopper GPU, and this build has code for those.
  bool is_tuned() const {
#ifdef MOEFUSE_WITH_SM90
    return capability == 90;
#else
    return false;
#endif
  }
};

// Lives for one call of an operator, with `device` current.
class Context {
 public:
  // Returns device memory that stays valid for the work of this call.
  using Allocate = std::function<void*(int64_t bytes)>;

  Context(int device, CUstream_st* stream, Allocate allocate);

  int device() const { return device_; }
  CUstream_st* stream() const { return stream_; }
  const Gpu& gpu() const { return gpu_; }
  void* scratch(int64_t bytes) { return allocate_(bytes); }

  // A device counter that starts at zero. One memset serves several kernels.
  int* counter();

  // Allows `kernel` that much dynamic shared memory on this GPU, or throws. The driver is asked only the first time.
  void reserve_shared(const void* kernel, int bytes) const;

  // Why a product took a slower kernel than this GPU's best, if one did, for the caller to tell the user.
  void note_slow_path(const char* reason) { slow_path_ = reason; }
  const char* slow_path() const { return slow_path_; }

 private:
  int device_;
  CUstream_st* stream_;
  Gpu gpu_;
  Allocate allocate_;
  int* counters_ = nullptr;
  int counters_left_ = 0;
  const char* slow_path_ = nullptr;
};

}  // namespace moefuse::cuda
