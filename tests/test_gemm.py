import itertools
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernels import get_local_kernel

from . import every_gemm, every_kernel, reference
from .helpers import (
    FLOATS,
    HALVES,
    assert_rounded,
    assert_same_bits,
    captured,
    randn,
    require_gpu_memory,
    shifted,
    spaced,
)
from .launches import CAPABILITY, HOPPER, VARIANT, kernels_run
from .package import qk

QWEN3_8B = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (151936, 4096)]


def operands(m, n, k, dtype=torch.bfloat16, *, device):
    return [randn(*shape, dtype=dtype, device=device) for shape in ((m, k), (n, k), (n,))]


ON_SM100 = CAPABILITY is not None and CAPABILITY[0] == 10
FAMILY = "sm90" if HOPPER else "sm80"


@pytest.fixture
def most_rows(cuda):
    """The largest M that our own kernels should serve on this GPU, as far as the tests go."""
    return 64 if ON_SM100 else 5000


def every_form(package, a, b, bias, residual):
    n = len(b)
    return [
        package.gemm(a, b),
        package.gemm(a, b, bias, out_dtype=torch.float32),
        package.gemm_add(a, b, residual, bias),
        *package.gemm_qkv(a, *b.split([n // 2, n // 4, n - n // 2 - n // 4]), bias),
        package.gemm_swiglu(a, b[: n // 2], b[-(n // 2) :]),
    ]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m", [1, 64, 65, 3000])
def test_each_product_is_one_launch_of_this_gpus_kernel(cuda, most_rows, dtype, m):
    arguments = *operands(m, 1024, 512, dtype, device=cuda), randn(m, 1024, device=cuda).to(dtype)
    names = kernels_run(lambda: every_form(qk, *arguments))
    if m > most_rows:
        assert names and not any("qk::" in name for name in names)
    else:
        assert len(names) == 5 and all(f"qk::{FAMILY}::" in name for name in names), names


def test_the_sanitizers_cases_reach_every_kernel_in_the_library(cuda):
    if ON_SM100:
        pytest.skip("the larger cases are torch's here")
    (library,) = VARIANT.glob("*.so")
    mangled = rf"_ZN2qk4{FAMILY}\w*?4gemmI(\w+?)6ParamsE".encode()
    compiled = set(re.findall(mangled, library.read_bytes()))
    names = kernels_run(lambda: (every_gemm.exercise(), every_kernel.experts()))
    run = {name for name in names if f"qk::{FAMILY}::" in name}
    assert len(run) == len(compiled) > 0


def test_every_kernel_is_right_and_gives_the_bits_of_the_chosen_one(cuda, most_rows):
    for product, index in every_gemm.cases():
        if product.m <= most_rows:
            call, exact = product.prepare()
            with every_gemm.forced(index):
                out = call()
            assert_rounded(out, *exact())
            assert_same_bits(out, call())


def test_a_tiling_that_does_not_exist_is_refused(cuda):
    a, b, _ = operands(4, 16, 16, device=cuda)
    with every_gemm.forced(10**6), pytest.raises(RuntimeError, match="no tiling"):
        qk.gemm(a, b)
    assert_rounded(qk.gemm(a, b), *reference.gemm(a, b))


def test_the_fitter_finds_a_cost_that_the_model_had_wrong():
    from benchmarks.tuning import fit

    def product(m, n, k):
        """On a made-up card, where a pair of blocks takes 0.8 of the time of two alone."""
        tilings = [[0, 64, 1, 64, 1, 1, 10.0], [0, 64, 1, 64, 1, 2, 8.0]]
        return {
            "facts": [132, 66, 39, 32, 2000],
            "product": ["plain", m, [n], k, 16],
            "tilings": tilings,
        }

    samples = fit.Samples([product(128, n, 512) for n in (512, 1024, 2048)], fit.compile_model())
    costs = fit.read_costs()
    assert samples.losses(costs).min() > 0.2
    assert samples.losses(fit.fit(samples, costs)).max() == 0


@pytest.mark.parametrize("dtype", HALVES)
def test_the_portable_build_has_the_bits_of_hoppers(cuda, dtype):
    if not (HOPPER and (folder := os.environ.get("QWEN3_KERNELS_PORTABLE_BUILD"))):
        pytest.skip("needs a Hopper, and a build for 8.0+PTX in QWEN3_KERNELS_PORTABLE_BUILD")
    portable = get_local_kernel(Path(folder))
    sizes = [(6144, 4096), (1024, 12288), (1001, 1000), (264, 72), (9, 3)]
    for m, (n, k) in itertools.product([1, 7, 16, 31, 64, 130, 700, 2500], sizes):
        a, b, bias = operands(m, n, k, dtype, device=cuda)
        arguments = a, b / 8, bias, 30 * randn(m, n, dtype=dtype, device=cuda)
        pairs = zip(every_form(portable, *arguments), every_form(qk, *arguments), strict=True)
        for ours, hoppers in pairs:
            assert_same_bits(ours, hoppers)
    assert "qk::sm80::" in kernels_run(lambda: portable.gemm(a, b))[-1]


@pytest.mark.parametrize("rows", [1, 48, 700, 5000])
def test_fused_forms_see_what_the_kernel_before_wrote(cuda, rows):
    """Each argument in turn is the output of the product just before, in a buffer used before."""
    if ON_SM100:
        pytest.skip("weights are written by products that are torch's here")
    size = 1024
    shapes = [(rows, size)] * 3 + [(size, size)] * 3 + [(size,)]
    start = [
        randn(*shape, device=cuda) / (32 if i in (3, 4, 5) else 1) for i, shape in enumerate(shapes)
    ]
    a, residual, out, *weights, bias = state = [torch.empty_like(t) for t in start]
    tokens, matrices, ops = start[:3], start[3:6], qk.ops
    biases, wide = bias.new_empty(3 * size), a.new_empty(rows, 3 * size)

    def chain(between):
        def after_writing(target, source, weight, product, *arguments):
            target.zero_()
            for call in (
                lambda: ops.gemm(target, source, weight, None, None),
                lambda: product(*arguments),
            ):
                call()
                between()
            return arguments[0].clone()

        for tensor, value in zip(state, start, strict=True):
            tensor.copy_(value)
        writes = [(a, tokens[1], matrices[0])]
        writes += [(weight, matrices[i - 1], matrices[i]) for i, weight in enumerate(weights)]
        add = [*writes[:2], (residual, tokens[2], matrices[1]), (bias, tokens[0][0], matrices[2])]
        qkv = [(biases, tokens[0][0], torch.cat(matrices)), *writes]
        return [
            *(after_writing(*w, ops.gemm, out, a, weights[0], bias, residual) for w in add),
            *(after_writing(*w, ops.gemm_qkv, wide, a, *weights, biases) for w in qkv),
            *(after_writing(*w, ops.gemm_swiglu, out, a, *weights[:2]) for w in writes[:3]),
        ]

    expected = chain(torch.cuda.synchronize)
    assert all(tensor.isfinite().all() for tensor in expected)
    graph, results = captured(lambda: chain(lambda: None))
    for _ in range(10):
        graph.replay()
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [0, 1, 17, 130])
def test_odd_sizes(device, dtype, m):
    for n, k in itertools.product([0, 1, 64, 65, 129], repeat=2):
        a, b, bias = operands(m, n, k, dtype, device=device)
        assert_rounded(qk.gemm(a, b), *reference.gemm(a, b))
        assert_rounded(qk.gemm(a, b, bias), *reference.gemm(a, b, bias))


@pytest.mark.parametrize("m", [1, 16, 100])
def test_first_shape(device, m):
    a, b, _ = operands(m, 5120, 2048, torch.float16, device=device)
    assert_rounded(qk.gemm(a, b), *reference.gemm(a, b))


@pytest.mark.parametrize(("n", "k"), [(5120, 2048), *QWEN3_8B])
def test_qwen3_shapes_and_error_beside_cublas(cuda, n, k, monkeypatch):
    require_gpu_memory(20)
    dtype = torch.float16 if k == 2048 else torch.bfloat16
    for name in ("fp16", "bf16"):
        monkeypatch.setattr(
            torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", False
        )
    tokens, b, _ = operands(4096, n, k, dtype, device=cuda)
    for m in [1, 16, 64, 200] + ([512, 1000, 4096] if n < 10**5 else []):
        a = tokens[:m]
        exact, slack = reference.gemm(a, b)
        ours = qk.gemm(a, b)
        assert_rounded(ours, exact, slack)
        our_error, their_error = ((out.double() - exact).abs() for out in (ours, F.linear(a, b)))
        # Either may round the other way only where the exact value is within fp32's error of a tie.
        assert (our_error <= their_error + slack).all()
        assert our_error.mean() <= 1.01 * their_error.mean()


@given(
    batch=st.lists(st.integers(1, 20), max_size=2),
    n=st.integers(1, 400) | st.integers(1, 200).map(lambda n: 8 * n),
    k=st.integers(1, 200) | st.integers(1, 150).map(lambda n: 8 * n),
    dtype=st.sampled_from(FLOATS),
    bias_dtype=st.sampled_from([None, "same", torch.float32]),
    out_dtype=st.sampled_from([None, torch.float32]),
    offset=st.sampled_from([0, 1, 4, 8]),
    padding=st.sampled_from([0, 1, 8]),
)
def test_any_shape_and_alignment(
    device, batch, n, k, dtype, bias_dtype, out_dtype, offset, padding
):
    a, b = randn(*batch, k, dtype=dtype, device=device), randn(n, k, dtype=dtype, device=device)
    bias = bias_dtype and randn(
        n, dtype=dtype if bias_dtype == "same" else bias_dtype, device=device
    )
    expected = qk.gemm(a, b, bias, out_dtype=out_dtype)
    assert expected.dtype == (out_dtype or dtype)
    assert_rounded(expected, *reference.gemm(a, b, bias))

    a, b = shifted(a, offset, padding), shifted(b, offset, padding)
    guarded = expected.new_full((*batch, 16 + n + padding), 7)
    out = guarded[..., 8 + offset : 8 + offset + n]
    assert qk.gemm(a, b, bias, out=out, out_dtype=out_dtype) is out
    assert_same_bits(out, expected)
    out.fill_(7)
    assert (guarded == 7).all()


@pytest.mark.parametrize("m", [1, 9, 33, 70, 250, 1001])
def test_rows_around_out_stay_untouched(device, m):
    a, b, _ = operands(m, 5000, 64, device=device)
    guarded = a.new_full((m + 600, 5000), 7)
    assert_rounded(qk.gemm(a, b, out=guarded[300:-300]), *reference.gemm(a, b))
    assert (guarded[:300] == 7).all() and (guarded[-300:] == 7).all()


@given(
    m=st.integers(1, 600) | st.integers(601, 7000),
    sizes=st.lists(st.integers(1, 900).map(lambda n: 8 * n), min_size=3, max_size=3),
    k=st.sampled_from([64, 200, 1024]),
)
def test_products_of_many_tiles(cuda, m, sizes, k):
    n = sum(sizes)
    a, b, bias = operands(m, n, k, device=cuda)
    guarded = a.new_full((m + 512, n + 512), 7)
    out = qk.gemm(a, b, bias, out=guarded[256:-256, 256:-256])
    assert_rounded(out, *reference.gemm(a, b, bias))
    out.fill_(7)
    assert (guarded == 7).all()

    assert_rounded(torch.cat(qk.gemm_qkv(a, *b.split(sizes)), -1), *reference.gemm(a, b))
    gate, up = b[: n // 2], b[n // 2 :] / 8
    assert_rounded(qk.gemm_swiglu(a, gate, up), *reference.swiglu(a, gate, up))


def test_other_layouts(device):
    a, b, bias = operands(24, 72, 136, device=device)
    expected = qk.gemm(a, b, bias)
    assert_same_bits(qk.gemm(shifted(a, 0, 3), b.T.contiguous().T, spaced(bias)), expected)
    assert_same_bits(qk.gemm(spaced(a), b, bias, out=expected.new_empty(72, 24).T), expected)
    swapped = a.view(4, 6, 136).transpose(0, 1)
    assert_same_bits(qk.gemm(swapped, b), qk.gemm(swapped.contiguous(), b))
    repeated = a[:1].expand_as(a)
    assert_same_bits(qk.gemm(repeated, b), qk.gemm(repeated.contiguous(), b))


def test_infinities_and_nans_stay_in_their_row_and_column(device):
    a, b, _ = operands(20, 100, 72, device=device)
    expected = qk.gemm(a, b)
    a[3, 71], b[99, 0] = torch.nan, torch.inf
    out = qk.gemm(a, b)
    assert out[3].isnan().all() and not out[:, 99].isfinite().any()
    assert_same_bits(out[4:, :99], expected[4:, :99])


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [
        (5120, 2048, torch.float16),
        (4096, 4096, torch.bfloat16),
        (24576, 328, torch.bfloat16),
        (1001, 1000, torch.float16),
    ],
)
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_a_row_has_the_same_bits_in_any_batch(cuda, most_rows, n, k, dtype, with_bias, out_dtype):
    a, b, bias = operands(most_rows, n, k, dtype, device=cuda)
    bias = bias if with_bias else None
    whole = qk.gemm(a, b, bias, out_dtype=out_dtype)
    for m in [*range(1, 301), 383, 512, 777, 1000, 1536, 2048, 4096]:
        start = m * 7 % max(1, most_rows - m)
        rows = slice(start, start + m)
        assert_same_bits(qk.gemm(a[rows], b, bias, out_dtype=out_dtype), whole[rows])


def test_fused_forms_have_the_same_bits_in_any_batch(cuda, most_rows):
    a, b, _ = operands(min(most_rows, 1100), 6144, 1024, device=cuda)
    residual = randn(len(a), 6144, device=cuda)

    def forms(rows):
        qkv = torch.cat(qk.gemm_qkv(a[rows], *b.split([4096, 1024, 1024])), -1)
        return qkv, qk.gemm_swiglu(a[rows], *b.chunk(2)), qk.gemm_add(a[rows], b, residual[rows])

    whole = forms(slice(None))
    assert_same_bits(whole[0], qk.gemm(a, b))
    for m in [*range(1, 140, 3), 200, 256, 512]:
        for part, expected in zip(forms(slice(-m, None)), whole, strict=True):
            assert_same_bits(part, expected[-m:])


@given(
    m=st.integers(0, 20) | st.integers(21, 400),
    sizes=st.lists(st.integers(0, 300) | st.sampled_from([128, 1024]), min_size=3, max_size=3),
    k=st.integers(0, 300) | st.just(1024),
    dtype=st.sampled_from(FLOATS),
    with_bias=st.booleans(),
)
def test_fused_forms(device, m, sizes, k, dtype, with_bias):
    a, b, bias = operands(m, sum(sizes), k, dtype, device=device)
    bias = bias if with_bias else None
    weights = [weight.clone() for weight in b.split(sizes)]
    parts = qk.gemm_qkv(a, *weights, bias)
    assert [part.shape for part in parts] == [(m, n) for n in sizes]
    assert_rounded(torch.cat(parts, -1), *reference.gemm(a, b, bias))

    residual = randn(m, len(b), dtype=dtype, device=device)
    added = qk.gemm_add(a, b, residual, bias)
    assert_rounded(added, *reference.gemm(a, b, bias, residual))
    assert_same_bits(qk.gemm_add(a, b, spaced(residual), bias), added)

    up = torch.randn_like(b) / 8
    assert_rounded(qk.gemm_swiglu(a, b, up), *reference.swiglu(a, b, up))


def test_autocast(device):
    a, b, bias = operands(5, 40, 64, torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, wide = qk.gemm(a, b, bias), qk.gemm(a, b, bias, out_dtype=torch.float32)
        assert out.dtype == F.linear(a, b, bias).dtype == torch.bfloat16
    exact = reference.gemm(a.bfloat16(), b.bfloat16(), bias.bfloat16())
    assert_rounded(out, *exact)
    assert_rounded(wide, *exact)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("batch", [(), (3, 5)])
def test_gradients(device, dtype, tolerance, batch):
    shapes = (*batch, 32), (24, 32), (24, 32), (24,), (*batch, 24)
    leaves = [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    upstream = randn(4, *batch, 24, dtype=dtype, device=device)

    def ours(a, b, up, bias, residual):
        qkv = torch.cat(qk.gemm_qkv(a, *b.split([16, 4, 4]), bias), -1)
        return qk.gemm(a, b, bias), qk.gemm_add(a, b, residual), qk.gemm_swiglu(a, b, up), qkv

    def exact(a, b, up, bias, residual):
        product = F.linear(a, b)
        return product + bias, product + residual, F.silu(product) * F.linear(a, up), product + bias

    actual = torch.autograd.grad(torch.stack(ours(*leaves)), leaves, upstream)
    wide = [leaf.double() for leaf in leaves]
    expected = torch.autograd.grad(torch.stack(exact(*wide)), wide, upstream.double())
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


REFUSED = {
    "a must be float16, bfloat16 or float32, got int64": lambda a, b: qk.gemm(a.long(), b),
    r"a must have shape \[\.\.\., K\], got \[\]": lambda a, b: qk.gemm(a[0, 0], b),
    "b must be bfloat16 like a, got float16": lambda a, b: qk.gemm(a, b.half()),
    r"b must have shape \[N, K\], got \[16\]": lambda a, b: qk.gemm(a, b[0]),
    r"b must have shape \[16, 16\], got \[16, 15\]": lambda a, b: qk.gemm(a, b[:, 1:]),
    r"bias must have shape \[16\], got \[1, 16\]": lambda a, b: qk.gemm(a, b, a[:1]),
    "out_dtype must be None, torch.bfloat16 or": lambda a, b: qk.gemm(a, b, out_dtype=torch.half),
    "out must be torch.bfloat16 .*got torch.float32": lambda a, b: qk.gemm(a, b, out=a.float()),
    r"out must have shape \[4, 16\], got \[16, 16\]": lambda a, b: qk.gemm(a, b, out=b.clone()),
    "out must not overlap a": lambda a, b: qk.gemm(a, b, out=a),
    "out must not overlap b": lambda a, b: qk.gemm(a, b, out=b[:4]),
    r"residual must have shape \[4, 16\]": lambda a, b: qk.gemm_add(a, b, a[0]),
    r"up_weight must have shape \[16, 16\]": lambda a, b: qk.gemm_swiglu(a, b, b[1:]),
    "v_weight must be bfloat16 like a": lambda a, b: qk.gemm_qkv(a, b, b, b.float()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(device, message):
    a, b, _ = operands(4, 16, 16, device=device)
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message](a, b)
    assert_rounded(qk.gemm(a, b), *reference.gemm(a, b))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m", [3, 300])
def test_a_graph_outlives_other_shapes_and_the_allocator_cache(cuda, dtype, m):
    a, b, bias = operands(m, 1000, 515, dtype, device=cuda)
    graph, out = captured(lambda: qk.gemm(a, b, bias))
    for other in (1, 77, 600):
        qk.gemm(*operands(other, 2048, 1024, dtype, device=cuda))
    torch.cuda.empty_cache()
    a.normal_()
    graph.replay()
    assert_rounded(out, *reference.gemm(a, b, bias))


def test_more_than_2_to_the_31_outputs(cuda):
    require_gpu_memory(16)
    a, b, _ = operands(524289, 4096, 64, device=cuda)
    rows = [0, 262144, 524287, 524288]
    assert_rounded(qk.gemm(a, b)[rows], *reference.gemm(a[rows], b))


def test_no_workspace(cuda, most_rows):
    a, b, bias = operands(most_rows, 4096, 512, device=cuda)
    out = qk.gemm(a, b)
    torch.cuda.reset_peak_memory_stats()
    qk.gemm(a, b, bias, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
