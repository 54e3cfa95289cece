// Tensor maps, which tell TMA how an array lies in memory and what box of it one copy moves.
#pragma once

#include "cuda/driver.cuh"

namespace moefuse::cuda::sm90 {

// The first axis is contiguous, and the others' strides count bytes. A box holds zeros where it sticks
// out. If `swizzled`, its lines have 32, 64 or 128 bytes.
template <int kRank>
CUtensorMap tensor_map(const void* data, int element_bytes, const int64_t (&sizes)[kRank],
                       const int64_t (&strides)[kRank - 1], dim3 box, bool swizzled) {
  cuuint64_t all_sizes[kRank], all_strides[kRank - 1];
  cuuint32_t all_box[kRank], steps[kRank];
  for (int axis = 0; axis < kRank; ++axis) {
    all_sizes[axis] = sizes[axis];
    if (axis > 0) all_strides[axis - 1] = strides[axis - 1];
    all_box[axis] = axis == 0 ? box.x : axis == 1 ? box.y : axis == 2 ? box.z : 1;
    steps[axis] = 1;
  }
  const auto type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const int line = box.x * element_bytes;
  const auto swizzle = !swizzled    ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : line == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                       : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : CU_TENSOR_MAP_SWIZZLE_128B;

  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  CUtensorMap map;
  const CUresult status = encode(&map, type, kRank, const_cast<void*>(data), all_sizes, all_strides, all_box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("moefuse: the driver refused a tensor map, with error " + std::to_string(status));
  }
  return map;
}

}  // namespace moefuse::cuda::sm90
