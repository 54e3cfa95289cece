// Checks for a tensor that is written in place.
#pragma once

#include "ops/check.h"

namespace moefuse::ops {

// Raises unless every element has memory of its own, as an expanded tensor's do not.
void check_no_self_overlap(const char* name, const Tensor& written);

// Raises if the stretches of memory that the two tensors span meet.
void check_apart(const char* name, const Tensor& written, const char* other_name, const OptionalTensor& other);

}  // namespace moefuse::ops
