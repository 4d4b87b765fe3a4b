// Draws one token from each row of logits or probabilities.
#pragma once

#include <type_traits>

#include "common/gpu.h"
#include "common/rows.h"

namespace qk {

// With each token's mass at most 2^36, a row's total then fits 64 bits.
constexpr int64_t kMaxVocabulary = int64_t(1) << 27;

// The dtypes in which the kernels read parameters.
constexpr bool is_parameter_dtype(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF64 || dtype == DType::kI32 ||
         dtype == DType::kI64;
}

// A parameter: one value for each row, or else `constant`.
template <class T>
struct PerRow {
  T constant{};
  const void* data = nullptr;
  int64_t stride = 0;
  DType dtype = std::is_integral_v<T> ? DType::kI64 : DType::kF64;
};

struct SamplingArgs {
  DType dtype;
  bool from_probs;  // then only top_k filters, and there are no log-probabilities
  int vocabulary;
  int64_t rows;
  Rows scores;
  PerRow<double> temperature, top_k, top_p, min_p;
  PerRow<int64_t> seed, offset;
  int64_t* ids;
  float* logprobs;  // optional
};

void sample_cpu(const SamplingArgs& args, int64_t first_row, int64_t end_row);

void sample_cuda(const SamplingArgs& args, const Stream& stream);

}  // namespace qk
