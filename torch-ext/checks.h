// Checks of arguments. A failed one raises RuntimeError: "<name> must <expected>, got <what came>".
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/types.h"
#include "torch_binding.h"

namespace qk::binding {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// A tensor with the name that the user knows it by.
struct Named {
  const char* name;
  const Tensor& tensor;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

std::string describe(Sizes sizes);
std::string describe_dtype(const Tensor& tensor);

// Any integer or floating-point type.
DType real_dtype(Named arg);

// fp16, bf16 or fp32.
DType float_dtype(Named arg);

void check_dims(Named arg, int64_t least, int64_t most, const char* layout);
void check_shape(Named arg, Sizes expected);
void check_at_most(const char* what, int64_t value, int64_t limit);
void check_eps(double eps);
void check_same_device(Named arg, Named reference);

// The same device and dtype as `reference`.
void check_like(Named arg, Named reference);

// The same, but fp32 will do too. Returns whether it is fp32.
bool check_like_or_fp32(Named arg, Named reference);

void check_no_self_overlap(Named out);
void check_disjoint(Named out, Named input);

bool is_same_view(const Tensor& a, const Tensor& b);

}  // namespace qk::binding
