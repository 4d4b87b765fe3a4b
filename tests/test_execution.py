"""What every operation promises about graphs, streams and threads."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .helpers import assert_same_bits, captured, randn
from .package import ROOT, qk


def every_operation(x, weight, b, caches, slots, step=0):
    normed, summed = qk.add_rmsnorm(qk.rmsnorm(x, weight), x, weight)
    q, k, v = (t.unflatten(1, (-1, 64)) for t in qk.gemm_qkv(normed, b, b[:128], b[128:]))
    rope = weight[:64], weight[64:128], x[:, :64], x[:, 64:128]
    q = qk.qk_norm_rope(q, k, v, *rope, *caches, slots)
    attended = qk.decode_attention(q, *caches, slots + 1).flatten(1)
    hidden = qk.gemm_add(qk.gemm_swiglu(attended, b, b), b, summed)
    qk.rmsnorm(hidden, weight, out=hidden)
    logits = qk.gemm(
        hidden, b, weight, out=torch.empty_like(x, dtype=torch.float32), out_dtype=torch.float32
    )
    drawn = qk.sample(
        logits, top_k=slots, top_p=0.9, seeds=slots, offsets=step, return_logprob=True
    )
    return logits, *drawn, qk.top_k_sampling_from_probs(logits.abs(), 5, seeds=slots)


def inputs(device, batch=5):
    x, weight, b = (randn(*shape, device=device) for shape in [(batch, 256), (256,), (256, 256)])
    caches = [randn(batch, 2, 16, 64, device=device) for _ in range(2)]
    return x, weight, b / 16, caches, torch.arange(batch, device=device) + 3


def assert_all_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted)


def test_inference_mode_and_another_thread(device):
    arguments = inputs(device)
    expected = every_operation(*arguments)
    with torch.inference_mode():
        assert_all_same_bits(every_operation(*arguments), expected)
    with ThreadPoolExecutor() as pool:
        assert_all_same_bits(pool.submit(every_operation, *arguments).result(), expected)


def test_a_graph_which_also_proves_the_stream_and_that_nothing_waits(cuda):
    arguments = inputs(cuda)
    graph, results = captured(lambda: every_operation(*arguments))
    arguments[0].normal_()
    graph.replay()
    assert_all_same_bits(results, every_operation(*arguments))


def test_tensors_on_another_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = inputs("cuda:1")
    with torch.cuda.device(1):
        expected = every_operation(*arguments)
    assert_all_same_bits(every_operation(*arguments), expected)


@pytest.mark.parametrize("rows", [1, 48, 700])
def test_each_kernel_sees_what_the_one_before_wrote(cuda, rows):
    """Every argument in turn is the output of the kernel just before, in a buffer used before."""
    start = [randn(*shape, device=cuda) for shape in [(rows, 2048), (2048, 2048), (2048,)]]
    a, b, bias = state = [torch.empty_like(t) for t in start]
    out, small = torch.empty_like(a), torch.full_like(bias, 0.02)

    def chain(between):
        for tensor, value in zip(state, start, strict=True):
            tensor.copy_(value)
        ids = []
        for _ in range(6):
            for call in (
                lambda: qk.rmsnorm(b, small, out=b),
                lambda: qk.gemm(a, b, bias, out=out),
                lambda: qk.rmsnorm(out, bias, out=a),
                lambda: qk.gemm(a, b, out=out),
                lambda: qk.gemm(out[-1], b, out=bias),
                lambda: qk.gemm(a, b, bias, out=out),
                lambda: ids.append(qk.sample(out, top_k=9, seeds=ids[-1] if ids else seeds)),
                lambda: qk.rmsnorm(start[2], bias, out=out[0]),
                lambda: qk.rmsnorm(out, small, out=a),
                lambda: qk.gemm(start[1][:64], b, out=scratch),
                lambda: qk.gemm(scratch, start[1], out=b[-64:]),
                lambda: qk.gemm(a, b, out=out),
            ):
                call()
                between()
        return [a.clone(), b.clone(), out.clone(), *ids]

    seeds, scratch = torch.arange(rows, device=cuda), b.new_empty(64, 2048)
    expected = chain(torch.cuda.synchronize)
    assert expected[2].isfinite().all()
    graph, results = captured(lambda: chain(lambda: None))
    for _ in range(10):
        graph.replay()
        assert_all_same_bits(results, expected)


@pytest.mark.parametrize("rows", [2, 600])
def test_attention_sees_what_the_kernel_before_wrote(cuda, rows):
    """Its queries, caches, lengths and page table in turn, in buffers used before."""
    q, pool = randn(rows, 8, 128, device=cuda), randn(2, 128, 2, 16, 128, device=cuda)
    weight, angles = torch.ones_like(q[0, 0]), randn(rows, 128, device=cuda)
    scores, seeds = torch.randn(128, 2048, device=cuda), torch.arange(128, device=cuda)
    scores[:, :rows] = -torch.inf
    starts, places = torch.tensor([0, rows], device=cuda), torch.arange(rows, device=cuda)
    pages, slots = places // 16, places % 16

    def chain(between):
        def after(result):
            between()
            return result

        out, cache, table = q, pool.clone(), seeds[None]
        for turn in range(6):
            ends = after(qk.sample(scores[:1], seeds=seeds[:1], offsets=turn))
            out = after(qk.attention(out, *cache, ends, page_table=table, query_starts=starts))
            paging = {"query_starts": starts}
            paging["page_table"] = after(qk.sample(pool[0, :, 0, 0], seeds=seeds, offsets=turn))[
                None
            ]
            out = after(qk.attention(out, *cache, ends, **paging))
            heads = out, out[:, :2], out[:, 2:4], weight, weight, angles, angles
            out = after(qk.qk_norm_rope(*heads, *cache, slots, pages=pages))
            out = after(qk.attention(out, *cache, ends, **paging))
            after(qk.rmsnorm(cache, weight, out=cache))
            out = after(qk.rmsnorm(after(qk.attention(out, *cache, ends, **paging)), weight))
        return out, cache

    expected = chain(torch.cuda.synchronize)
    assert expected[0].isfinite().all()
    graph, results = captured(lambda: chain(lambda: None))
    for _ in range(10):
        graph.replay()
        assert_all_same_bits(results, expected)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(
    "part", ["rmsnorm", "gemm", "packed", "experts", "sampling", "attention", "generate"]
)
def test_compute_sanitizer(cuda, tool, part, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has true bounds
    sanitizer = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name=kns=2qk",
    ]
    command = [*sanitizer, sys.executable, "-m", "tests.every_kernel", part]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "SUMMARY: 0 " in result.stdout, (
        result.stdout[:6000] + result.stderr
    )
