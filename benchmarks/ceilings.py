"""What this GPU can do. Bandwidths are in bytes a microsecond."""

from functools import cache

import torch
import triton
import triton.language as tl

from .timer import time_on_gpu

_BYTES = 2 << 30


@triton.jit
def _sum_blocks(source: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    index = tl.program_id(0)
    tl.store(sums + index, tl.sum(tl.load(source + index * block + tl.arange(0, block))))


@cache
def read_bandwidth() -> float:
    source = torch.randn(_BYTES // 4, device="cuda")
    sums = source.new_empty(len(source) // 8192)
    read = {"read": lambda _: _sum_blocks[(len(sums),)](source, sums, 8192, num_warps=8)}
    return _BYTES / time_on_gpu(read, 1, 4)["read"]


@cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written, by the better of a memcpy and an elementwise kernel."""
    source = torch.randn(_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    copies = {
        "memcpy": lambda _: target.copy_(source),
        "neg": lambda _: torch.neg(source, out=target),
    }
    return 2 * _BYTES / min(time_on_gpu(copies, 1, 4).values())


@cache
def product_rate() -> float:
    """Operations a microsecond of cuBLAS, on random bf16 matrices."""
    size = 8192
    a, b, out = torch.randn(3, size, size, dtype=torch.bfloat16, device="cuda")
    return 2 * size**3 / time_on_gpu({"mm": lambda _: torch.mm(a, b.T, out=out)}, 1, 4)["mm"]
