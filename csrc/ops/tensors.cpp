#include "ops/tensors.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <mutex>
#include <utility>

namespace moefuse::ops {
namespace {

constexpr int kAlignment = 16;

int32_t shim_code(ScalarType type) { return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type)); }

// Up to 2.11, the stable ABI logs a failure with its C++ frames. While one of these lives, only fatal messages show.
class QuietLog {
 public:
  QuietLog() { count(1); }
  ~QuietLog() { count(-1); }
  QuietLog(const QuietLog&) = delete;
  QuietLog& operator=(const QuietLog&) = delete;

 private:
  static void count(int change) {
    constexpr int kFatal = 3;
    static int* const level = [] {
      void* library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
      return static_cast<int*>(dlsym(library ? library : RTLD_DEFAULT, "FLAGS_caffe2_log_level"));
    }();
    static std::mutex mutex;
    static int alive = 0, usual = 0;
    if (!level) return;
    const std::lock_guard lock(mutex);
    if (alive == 0) usual = std::exchange(*level, kFatal);
    if ((alive += change) == 0) *level = usual;
  }
};

// Lines of each matrix are padded to a multiple of `line_multiple` elements.
Tensor allocate(const Tensor& with, const Sizes& sizes, ScalarType type, bool transposed, int line_multiple) {
  const int rank = sizes.size();
  Sizes strides(rank);
  int64_t elements = 1;
  for (int i = rank - 1; i >= 0; --i) {
    const int axis = transposed && i >= rank - 2 ? 2 * rank - 3 - i : i;
    strides[axis] = elements;
    const int64_t size = round_up(std::max<int64_t>(sizes[axis], 1), i == rank - 1 ? line_multiple : 1);
    MOEFUSE_REQUIRE(!__builtin_mul_overflow(elements, size, &elements), "a tensor of shape ", describe(sizes),
                    " is too large");
  }
  const bool cuda = with.is_cuda();
  const QuietLog quiet;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(rank, sizes.data(), strides.data(), shim_code(type),
                               cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                               cuda ? with.get_device_index() : 0, &handle) != AOTI_TORCH_SUCCESS) {
    // The stable ABI loses PyTorch's exception. Python makes a `torch.OutOfMemoryError` of these words.
    throw std::runtime_error(std::string(cuda ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.") +
                             " moefuse could not allocate a " + describe(type) + " tensor of shape " + describe(sizes));
  }
  return Tensor(handle);
}

Tensor filled_from(const Tensor& source, Tensor copy) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), source.get(), false));  // `stable::copy_` looks it up by name.
  return copy;
}

bool starts_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % kAlignment == 0; }

// In elements. Only the tensor cores have demands beyond one contiguous axis.
int alignment(const Tensor& tensor, ScalarType type) {
  if (!tensor.is_cuda()) return 1;
  return kAlignment / (type == ScalarType::Char ? 1 : type == ScalarType::Int || type == ScalarType::Float ? 4 : 2);
}

Tensor as_operand(const Tensor& tensor, ScalarType type, bool transposed) {
  const int64_t rank = tensor.dim();
  const int64_t step = tensor.stride(rank - (transposed ? 2 : 1)), line = tensor.stride(rank - (transposed ? 1 : 2));
  const int multiple = alignment(tensor, type);
  const auto regular = [&](int64_t stride) { return stride > 0 && stride % multiple == 0; };
  const bool will_do = tensor.scalar_type() == type && step == 1 && regular(line) && line <= kMaxWidth &&
                       (rank == 2 || tensor.size(0) <= 1 || regular(tensor.stride(0))) &&
                       (multiple == 1 || starts_aligned(tensor));
  return will_do ? tensor : filled_from(tensor, allocate(tensor, sizes_of(tensor), type, transposed, multiple));
}

}  // namespace

Tensor empty(const Tensor& with, const Sizes& sizes, ScalarType type) { return allocate(with, sizes, type, false, 1); }

Tensor empty_matrices(const Tensor& with, const Sizes& sizes, ScalarType type, bool transposed) {
  return allocate(with, sizes, type, transposed, 1);
}

bool is_transposed(const Tensor& matrices) {
  const int64_t rank = matrices.dim();
  return matrices.stride(rank - 2) == 1 && matrices.stride(rank - 1) != 1;
}

bool is_dense(const Tensor& tensor) { return tensor.is_contiguous() && starts_aligned(tensor); }

bool has_dense_matrices(const Tensor& matrices) {
  if (is_dense(matrices) || is_dense(swap_last_axes(matrices))) return true;
  const int inner = is_transposed(matrices) ? 1 : 2;
  return starts_aligned(matrices) && matrices.stride(inner) == 1 &&
         matrices.stride(3 - inner) == matrices.size(inner) &&
         matrices.stride(0) >= matrices.size(1) * matrices.size(2) && matrices.stride(0) % 4 == 0;
}

bool have_same_strides(const Tensor& first, const Tensor& second) {
  return first.strides().vec() == second.strides().vec();
}

Tensor swap_last_axes(const Tensor& matrices) { return torch::stable::transpose(matrices, -2, -1); }

Tensor as_dense(const Tensor& tensor, ScalarType type) {
  if (tensor.scalar_type() == type && is_dense(tensor)) return tensor;
  return filled_from(tensor, empty(tensor, sizes_of(tensor), type));
}

Tensor as_dense(const Tensor& tensor) { return as_dense(tensor, tensor.scalar_type()); }

OptionalTensor as_dense(const OptionalTensor& tensor, ScalarType type) {
  return tensor ? OptionalTensor(as_dense(*tensor, type)) : std::nullopt;
}

OptionalTensor as_dense(const OptionalTensor& tensor) {
  return tensor ? as_dense(tensor, tensor->scalar_type()) : tensor;
}

Tensor as_matrices(const Tensor& tensor, ScalarType type) { return as_operand(tensor, type, is_transposed(tensor)); }

Tensor as_matrices(const Tensor& tensor, ScalarType type, bool transposed) {
  return as_operand(tensor, type, transposed);
}

Tensor as_rows(const Tensor& tensor, ScalarType type) {
  if (tensor.dim() == 2) return as_operand(tensor, type, false);
  return as_operand(torch::stable::reshape(tensor, {count_rows(tensor), tensor.size(tensor.dim() - 1)}), type, false);
}

int64_t count_rows(const Tensor& tensor) {
  int64_t rows = 1;
  for (int64_t axis = 0; axis + 1 < tensor.dim(); ++axis) rows *= tensor.size(axis);
  return rows;
}

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::Float: return DType::kFloat32;
    case ScalarType::Double: return DType::kFloat64;
    default: fail("expected a float type, but got ", describe(type));
  }
}

Operand keeping_rows(const Tensor& matrices) {
  const int64_t rank = matrices.dim();
  const bool stacked = rank == 3 && matrices.size(0) > 1;
  return {matrices.data_ptr(), stacked ? matrices.stride(0) : 0, matrices.stride(rank - 2), matrices.stride(rank - 1)};
}

Operand keeping_columns(const Tensor& matrices) {
  Operand operand = keeping_rows(matrices);
  std::swap(operand.outer_stride, operand.depth_stride);
  return operand;
}

}  // namespace moefuse::ops
