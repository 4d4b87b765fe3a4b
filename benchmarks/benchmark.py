"""For `kernels benchmark`, which fetches this file alone and times eager calls."""

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark


class Qwen3Benchmark(Benchmark):
    """Inputs are scaled so that 16-bit rounding stays under the runner's fixed tolerance."""

    seed = 0

    def setup(self) -> None:
        device = self.device
        self.x = torch.randn(16, 2048, dtype=torch.float16, device=device)
        self.weight = torch.randn(5120, 2048, dtype=torch.float16, device=device) / 64
        self.probs = torch.randn(16, 151936, device=device).softmax(-1)

    def benchmark_rmsnorm(self) -> None:
        self.out = self.kernel.rmsnorm(self.x, self.weight[0], 1e-6)

    def verify_rmsnorm(self) -> torch.Tensor:
        return F.rms_norm(self.x, (2048,), self.weight[0], 1e-6)

    def benchmark_gemm(self) -> None:
        self.out = self.kernel.gemm(self.x, self.weight)

    def verify_gemm(self) -> torch.Tensor:
        return F.linear(self.x, self.weight)

    def benchmark_top_1(self) -> None:
        self.out = self.kernel.top_k_sampling_from_probs(self.probs, 1)

    def verify_top_1(self) -> torch.Tensor:
        return self.probs.argmax(-1)

    def benchmark_top_50(self) -> None:
        self.out = self.kernel.top_k_sampling_from_probs(self.probs, 50)
