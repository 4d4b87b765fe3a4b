"""Loads the local build with get_kernel, and checks and times three operations against torch."""

import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from kernels import get_kernel
from torch.utils.benchmark import Timer

from builder.manifest import GENERAL, REPO_ID, ROOT

# Without this line, get_kernel downloads the package from the Hub.
os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={ROOT / 'build'}")

device = "cuda" if torch.cuda.is_available() else "cpu"
qk = get_kernel(REPO_ID, version=GENERAL["version"], backend=device, trust_remote_code=True)

Call = Callable[[], torch.Tensor]


def show(name: str, error: float, allowed: float, ours: Call, theirs: Call) -> None:
    timers = [
        Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        for call in (ours, theirs)
    ]
    our_time, their_time = (timer.blocked_autorange().median * 1e6 for timer in timers)
    speed = f"{our_time:>12,.1f}{their_time:>12,.1f}{their_time / our_time:>9.1f}x"
    print(f"{name:<34}{error:>9.1e}{speed}", flush=True)
    if not error <= allowed:
        raise SystemExit(f"{name}: the error is above {allowed:.1e}")


def relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual - exact).abs().max() / exact.abs().max())


def rmsnorm(rows: int, width: int, eps: float) -> None:
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    weight = torch.randn_like(x[0])
    error = relative_error(
        qk.rmsnorm(x, weight, eps), F.rms_norm(x.double(), (width,), weight.double(), eps)
    )
    show(
        f"rmsnorm bf16 {rows} x {width}",
        error,
        2**-8,
        lambda: qk.rmsnorm(x, weight, eps),
        lambda: F.rms_norm(x, (width,), weight, eps),
    )


def gemm(m: int) -> None:
    a, b = (torch.randn(rows, 2048, dtype=torch.float16, device=device) for rows in (m, 5120))
    error = relative_error(qk.gemm(a, b), a.double() @ b.double().T)
    show(
        f"gemm fp16 {m} x 5120 x 2048", error, 2**-10, lambda: qk.gemm(a, b), lambda: F.linear(a, b)
    )


def top_k_sampling(batch: int, k: int = 50) -> None:
    probs = torch.randn(batch, 151936, device=device).softmax(-1)

    def in_torch() -> torch.Tensor:
        values, ids = probs.topk(k)
        return ids.gather(1, values.multinomial(1))

    ids = qk.top_k_sampling_from_probs(probs, k)
    outside = float((probs.topk(k).indices != ids[:, None]).all(1).sum())  # draws beyond the top k
    show(
        f"top-{k} sampling {batch} x 151936",
        outside,
        0,
        lambda: qk.top_k_sampling_from_probs(probs, k),
        in_torch,
    )


if __name__ == "__main__":
    print(f"Eager calls on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"{'operation':<34}{'error':>9}{'ours (us)':>12}{'torch (us)':>12}{'speed-up':>10}")
    for width, eps in [(128, 1e-6), (512, 1e-6), (4096, 1e-5)]:
        rmsnorm(4096, width, eps)
    for m in (1, 16, 4096 if device == "cuda" else 64):
        gemm(m)
    for batch in (1, 32):
        top_k_sampling(batch)
