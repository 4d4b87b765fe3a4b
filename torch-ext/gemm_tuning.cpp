// For tests and the tuning sweep. These are no part of the API.
#include "gemm/tuning.h"
#include "views.h"

namespace qk::binding {
namespace {

// The fields of each Tiling, end to end, for a dense product on the GPU of `on`.
std::vector<int64_t> gemm_tilings(const Tensor& on, int64_t m, std::vector<int64_t> weight_rows,
                                  int64_t k, bool gated, bool fp32_out, int64_t weight_bits) {
  if (weight_rows.size() > kMaxWeights) throw std::runtime_error("too many weights");
  constexpr int kUsualBlockShift = 7;
  GemmArgs args{};
  args.gated = gated, args.fp32_out = fp32_out;
  args.format = format_of(int(weight_bits)), args.block_shift = kUsualBlockShift;
  args.m = int(m), args.k = int(round_up(k, kGemmAlignment));
  for (size_t i = 0; i < weight_rows.size(); ++i) {
    args.b[i].rows = weight_rows[i];
    args.n = (gated ? 0 : args.n) + int(weight_rows[i]);
  }
  std::vector<int64_t> fields;
  if (!on.is_cuda() || args.m <= 0 || args.n <= 0) return fields;
  on_gpu(on, [&](const auto& stream) {
    for (const Tiling& t : list_gemm_tilings(args, stream.gpu)) {
      fields.insert(fields.end(), {t.flipped, t.width, t.warpgroups, t.group_rows, t.weight_cluster,
                                   t.token_cluster, int64_t(t.cycles)});
    }
  });
  return fields;
}

// What the cost model knows of that GPU.
std::vector<int64_t> gemm_gpu_facts(const Tensor& on) {
  std::vector<int64_t> facts;
  if (!on.is_cuda()) return facts;
  on_gpu(on, [&](const Stream& stream) {
    const Gpu& gpu = stream.gpu;
    facts = {gpu.multiprocessors, gpu.resident_clusters[2], gpu.resident_clusters[3],
             gpu.resident_clusters[4], int64_t(gpu.memory_bytes_per_cycle)};
  });
  return facts;
}

// The dispatcher needs a tensor to find an operation.
void force_gemm_tiling(const Tensor&, int64_t index) { forced_gemm_tiling = int(index); }

}  // namespace

Operations gemm_tuning_operations() {
  return {
      {"gemm_tilings(Tensor on, int m, int[] weight_rows, int k, bool gated, bool fp32_out, "
       "int weight_bits) -> int[]",
       TORCH_BOX(&gemm_tilings)},
      {"gemm_gpu_facts(Tensor on) -> int[]", TORCH_BOX(&gemm_gpu_facts)},
      {"force_gemm_tiling(Tensor on, int index) -> ()", TORCH_BOX(&force_gemm_tiling)},
  };
}

}  // namespace qk::binding
