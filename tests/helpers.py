"""Inputs in awkward layouts, and comparisons of every element."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]


def randn(*shape, dtype=torch.bfloat16, device):
    return torch.randn(shape, device=device).to(dtype)


def shifted(tensor, offset=1, padding=0):
    """The same values, `offset` elements into a buffer of NaN whose rows are `padding` longer."""
    *batch, width = tensor.shape
    rows = tensor.shape[:-1].numel()
    buffer = tensor.new_full((offset + rows * (width + padding),), torch.nan)
    view = buffer[offset:].view(*batch, width + padding)[..., :width]
    return view.copy_(tensor)


def spaced(tensor):
    """The same values, with a stride of two in the last dimension."""
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    differing = actual.view(bits) != expected.view(bits)
    assert not differing.any(), f"{int(differing.sum())} of {actual.numel()} elements differ"


def with_rounding(exact, slack, dtype):
    """The slack of a value once it is rounded to `dtype`."""
    info = torch.finfo(dtype)
    return slack + info.eps / 2 * (exact.abs() + slack).clamp(min=info.tiny)


def assert_rounded(actual, exact, slack):
    """Each element is `exact`, give or take the `slack` of fp32 arithmetic, rounded once."""
    assert actual.shape == exact.shape
    allowed = with_rounding(exact, slack, actual.dtype)
    wrong = ~((actual.double() - exact).abs() <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][0].item()} for {exact[wrong][0].item()}"
    )


def captured(function):
    """A CUDA graph of `function`, and what it returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def require_gpu_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


def run_on_two_ranks(module, *arguments):
    """On the CPU. Each rank prints "rank passed" at its end."""
    torchrun = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", module, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.stdout.count("rank passed") == 2, result.stderr


def peak_bytes(function):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before
