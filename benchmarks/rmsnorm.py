"""RMSNorm and add_rmsnorm in bf16."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from .ceilings import copy_bandwidth
from .peers import flashinfer, liger
from .timer import OURS, Point, count_sets, time_on_gpu

WIDTHS = (128, 512, 1024, 2560, 4096, 5120)
ROWS = (1, 16, 128, 1024, 4096, 16384)


def _plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _inputs(rows: int, width: int, count: int) -> tuple[Tensor, Tensor, float]:
    sets = count_sets(count * rows * width * 2)
    x = torch.randn(sets, count, rows, width, dtype=torch.bfloat16, device="cuda")
    return x, torch.randn_like(x[0, 0, 0]), 1e-5 if width == 4096 else 1e-6


def _check(name: str, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    exact, slack = reference.rmsnorm(x, weight, eps)
    # Peers may round up to three times.
    assert_rounded(out, exact, slack if name == OURS else exact.abs() * 2**-7)


def time_rmsnorm(rows: int, width: int) -> Point:
    sets, weight, eps = _inputs(rows, width, 1)
    x = list(sets[:, 0])
    torch.compiler.reset()
    compiled = torch.compile(_plain, dynamic=False)
    contenders: dict[str, Callable[[int], Tensor]] = {
        OURS: lambda i: qk.rmsnorm(x[i], weight, eps),
        "F.rms_norm": lambda i: F.rms_norm(x[i], (width,), weight, eps),
        "torch.compile": lambda i: compiled(x[i], weight, eps),
    }
    if flashinfer:
        contenders["FlashInfer"] = lambda i: flashinfer.norm.rmsnorm(x[i], weight, eps)
    if liger:
        contenders["Liger"] = lambda i: liger.rms_norm_forward(
            x[i], weight, eps, 0.0, "llama", None
        )[0]
    for name, contender in contenders.items():
        _check(name, contender(0), x[0], weight, eps)
    times = time_on_gpu(contenders, len(x))
    share = 2 * x[0].nbytes / times[OURS] / copy_bandwidth()
    return Point("RMSNorm", {"width": width, "rows": rows}, times, {"of copy bandwidth": share})


def time_add_rmsnorm(rows: int, width: int) -> Point:
    sets, weight, eps = _inputs(rows, width, 2)
    pairs = [(x, residual) for x, residual in sets]

    def in_flashinfer(i: int) -> tuple[Tensor, Tensor]:
        flashinfer.norm.fused_add_rmsnorm(*pairs[i], weight, eps)
        return pairs[i]

    def in_torch(i: int) -> tuple[Tensor, Tensor]:
        summed = torch.add(*pairs[i])
        return F.rms_norm(summed, (width,), weight, eps), summed

    contenders = {OURS: lambda i: qk.add_rmsnorm(*pairs[i], weight, eps), "torch": in_torch}
    if flashinfer:
        contenders["FlashInfer"] = in_flashinfer
    expected = torch.add(*pairs[0])
    for name, contender in contenders.items():  # FlashInfer last: it overwrites its inputs
        normed, summed = contender(0)
        assert torch.equal(summed, expected)
        _check(name, normed, expected, weight, eps)
    return Point("add_rmsnorm", {"width": width, "rows": rows}, time_on_gpu(contenders, len(pairs)))


def run() -> Iterator[Point]:
    for timed in (time_rmsnorm, time_add_rmsnorm):
        for width in WIDTHS:
            for rows in ROWS:
                yield timed(rows, width)
