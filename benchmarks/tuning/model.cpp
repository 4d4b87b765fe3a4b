// The cost model for fit.py, which then needs no GPU and no copy of the formulas.
#include "gemm/sm90/tiling.cpp"

namespace {

// As fit.py lays them out.
struct Sample {
  int resident_clusters[4], memory_bytes_per_cycle;
  int gated, fp32_out, weight_bits, m, k, weight_rows[qk::kMaxWeights];
  int flipped, width, warpgroups, group_rows, weight_cluster, token_cluster;
};

}  // namespace

extern "C" void predict(const Sample* samples, int count, const qk::sm90::Costs* costs,
                        double* cycles) {
  using namespace qk;
  using namespace qk::sm90;
  constexpr int kHopperSharedBytes = 227 << 10;
  Gpu gpu{};
  GemmArgs args{};
  for (const Sample* s = samples; s < samples + count; ++s) {
    std::copy(std::begin(s->resident_clusters), std::end(s->resident_clusters),
              gpu.resident_clusters + 1);
    gpu.multiprocessors = gpu.resident_clusters[1];
    gpu.memory_bytes_per_cycle = s->memory_bytes_per_cycle;
    gpu.shared_bytes_per_block = kHopperSharedBytes;
    args.gated = s->gated, args.fp32_out = s->fp32_out, args.m = s->m, args.k = s->k, args.n = 0;
    args.format = format_of(s->weight_bits);
    for (int p = 0; p < args.projections(); ++p) args.n += args.b[p].rows = s->weight_rows[p];
    args = with_rounded_tokens(args);
    const Tiling tiling{s->flipped,    s->width,          s->warpgroups,
                        s->group_rows, s->weight_cluster, s->token_cluster};
    *cycles++ = CostModel(tiled(args, gpu, tiling), args, gpu, *costs).cycles();
  }
}
