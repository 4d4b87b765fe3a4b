"""The CPU's products and attention, with each instruction set that this processor has."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from . import reference, test_attention, test_quantized
from .helpers import FLOATS, assert_rounded, assert_same_bits, randn, shifted
from .package import ROOT, qk

CAP = "QWEN3_KERNELS_MAX_CPU_ISA"
LANES = {"plain": 4, "avx2": 8, "avx512": 16, "avx512_bf16": 16}
# torch does not say whether a processor with AVX-512 has the bf16 instructions.
BEST = {"AVX2": "avx2", "AVX512": "avx512_bf16"}.get(
    torch.backends.cpu.get_cpu_capability(), "plain"
)
CHOSEN = min(BEST, os.environ.get(CAP) or BEST, key=list(LANES).index)


def cpu_randn(*shape, dtype):
    return randn(*shape, dtype=dtype, device="cpu")


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def every_form(a, b, up, bias, residual):
    third = len(b) // 3
    return (
        qk.gemm(a, b, out_dtype=torch.float32),
        qk.gemm_add(a, b, residual, bias),
        torch.cat(qk.gemm_qkv(a, *b.tensor_split([third, third + 1]), bias.float()), -1),
        qk.gemm_swiglu(a, b, up),
    )


def check_every_form(m, n, k, dtype, part, threads):
    """All rows against fp64; then some rows, moved and on other threads, against those bits."""
    a, b, up = (cpu_randn(rows, k, dtype=dtype) / 4 for rows in (m, n, n))
    bias, residual = cpu_randn(n, dtype=dtype), cpu_randn(m, n, dtype=dtype)
    torch.set_num_threads(1)
    whole = every_form(a, b, up, bias, residual)
    assert_rounded(whole[0], *reference.gemm(a, b))
    assert_rounded(whole[1], *reference.gemm(a, b, bias, residual))
    assert_rounded(whole[2], *reference.gemm(a, b, bias))
    assert_rounded(whole[3], *reference.swiglu(a, b, up))

    moved = [shifted(tensor, 1, 3) for tensor in (a[part], b, up, bias, residual[part])]
    torch.set_num_threads(threads)
    for out, expected in zip(every_form(*moved), whole, strict=True):
        assert_same_bits(out, expected[part])


@settings(max_examples=30)
@given(
    m=st.integers(1, 60),
    n=st.integers(1, 100),
    k=st.integers(0, 100) | st.integers(1020, 1060) | st.integers(2040, 2090),
    dtype=st.sampled_from(FLOATS),
    data=st.data(),
)
def test_every_form_is_right_and_has_the_same_bits_in_any_batch(m, n, k, dtype, data):
    check_every_form(m, n, k, dtype, slice(data.draw(st.integers(0, m - 1)), m), threads=1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), [(400, 70, 72), (100, 37, 4200), (7, 1001, 520)])
def test_many_blocks_of_tokens_on_any_number_of_threads(m, n, k, dtype):
    check_every_form(m, n, k, dtype, slice(1, m), threads=3)
    check_every_form(m, n, k, dtype, slice(m - 1, m), threads=2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("few", [1, 3, 6])
def test_few_tokens_have_the_batchs_bits_over_several_chunks_of_whole_steps(few, dtype):
    check_every_form(20, 70, 131 * 32, dtype, slice(0, few), threads=2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_column_has_the_same_bits_wherever_its_weights_lie(dtype):
    a, b, up = (cpu_randn(rows, 200, dtype=dtype) / 4 for rows in (9, 150, 150))
    plain, gated = qk.gemm(a, b), qk.gemm_swiglu(a, b, up)
    for part in itertools.starmap(slice, [(0, 1), (3, 20), (77, 150)]):
        assert_same_bits(qk.gemm(a, b[part]), plain[:, part])
        assert_same_bits(qk.gemm_swiglu(a, b[part], up[part]), gated[:, part])


def test_silu_over_its_whole_range():
    ends = torch.tensor([-3e38, -1e4, -1e-30, 0, 1e-30, 1e4, 3e38])
    gate = torch.cat([torch.linspace(-110, 110, 20001), ends])[:, None]
    one = torch.ones(1, 1)
    exact = torch.nn.functional.silu(gate.double()).T
    assert_rounded(
        qk.gemm_swiglu(one, gate, torch.ones_like(gate)), exact, exact.abs() * 2**-21 + 2e-36
    )
    special = qk.gemm_swiglu(torch.tensor([[torch.inf], [torch.nan]]), one, one)
    assert special[0] == torch.inf and special[1].isnan()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    one = torch.ones(1, 1, dtype=dtype)
    for out in qk.gemm(values, one), qk.gemm(one, values).T:
        if dtype == torch.bfloat16 and CHOSEN == "avx512_bf16":
            flushed = (values.abs() < torch.finfo(dtype).tiny) & (out == 0)
            out = torch.where(flushed, values, out)
        torch.testing.assert_close(out, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_weight_is_never_copied(dtype):
    a, b = cpu_randn(1, 1001, dtype=dtype), shifted(cpu_randn(64, 1001, dtype=dtype), 1, 3)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = qk.gemm(a, b)
    assert max(event.cpu_memory_usage for event in profile.function_events) == out.nbytes


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_on_any_number_of_threads(dtype):
    batch = test_attention.Ragged([(130, 150), (1, 300), (9, 9)], (6, 2), dtype=dtype, device="cpu")
    torch.set_num_threads(1)
    expected = batch.attend()
    torch.set_num_threads(3)
    assert_same_bits(batch.attend(), expected)


@pytest.mark.parametrize("heads", [(1, 1), (4, 2)])
def test_a_later_nan_does_not_reach_earlier_queries(heads):
    batch = test_attention.Ragged([(45, 45)], heads, device="cpu")
    expected = batch.attend()
    for cache in batch.caches:
        cache[batch.table[0, 2], :, 8] = torch.nan
    out = batch.attend()
    assert_same_bits(out[:40], expected[:40])
    assert out[40:].isnan().all()


def test_vectors_are_as_wide_as_processor_and_cap_allow():
    """A small term is lost if it shares a lane with the 1, which the -1 cancels only later."""
    places = [4, 8, 16]
    a = torch.zeros(3, 64)
    a[:, 0], a[:, 32], a[range(3), places] = 1, -1, 2**-24
    lost = qk.gemm(a, torch.ones(1, 64))[:, 0] == 0
    assert lost.tolist() == [place % LANES[CHOSEN] == 0 for place in places]


def python_with_cap(cap, *arguments):
    """The variable is read once, so each value needs a process."""
    command, variables = [sys.executable, *arguments], os.environ | {CAP: cap}
    return subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("cap", list(LANES)[: list(LANES).index(CHOSEN)])
def test_lesser_instruction_sets(cap):
    attention = f"{test_attention.__file__}::test_ragged_queries_over_pages[cpu]"
    packed = test_quantized.__file__
    chosen = "not instruction_set and not cuda and (not test_quantized or fp64 or batch or code)"
    run = python_with_cap(cap, "-m", "pytest", __file__, attention, packed, "-k", chosen)
    assert run.returncode == 0, run.stdout


def test_an_unknown_instruction_set_is_refused():
    program = "import torch; from tests.package import qk; qk.gemm(*torch.ones(2, 1, 1))"
    message = f"RuntimeError: {CAP} must be plain, avx2, avx512 or avx512_bf16, got sse"
    assert message in python_with_cap("sse", "-c", program).stderr
