"""`quantize`, and packed weights in the products and in `experts`."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from . import reference
from .helpers import FLOATS, HALVES, assert_rounded, assert_same_bits, captured, randn, shifted
from .package import qk
from .test_experts import block

FORMATS = ["fp8", "int4"]


def varied(*shape, dtype=torch.bfloat16, device):
    """Rows and columns differ in size, so that a wrong scale shows."""
    rows, columns = (torch.rand(n, device=device) * 4 - 2 for n in shape[-2:])
    sizes = rows.cumsum(0).sin()[:, None].exp() * columns.sort().values.exp2()
    return (torch.randn(shape, device=device) * sizes / max(1, shape[-1]) ** 0.5).to(dtype)


def in_blocks(reduce, values, rows):
    """For each element, the reduction of its block of 128 columns."""
    out = torch.empty_like(values)
    for n in range(0, values.shape[0], rows):
        for k in range(0, values.shape[1], 128):
            out[n : n + rows, k : k + 128] = reduce(values[n : n + rows, k : k + 128])
    return out


@settings(max_examples=25)
@given(n=st.integers(1, 270), k=st.integers(1, 300), dtype=st.sampled_from(FLOATS))
def test_quantize_rounds_to_nearest(device, n, k, dtype):
    weight = varied(n, k, dtype=dtype, device=device)
    exact = weight.double().cpu()
    step = in_blocks(lambda b: (b.max().clamp(min=0) - b.min().clamp(max=0)) / 15, exact, 1)
    # A 4-bit scale is a value of the weight's dtype: at most the next one up.
    step += torch.finfo(dtype).eps * step.clamp(min=torch.finfo(dtype).tiny)
    # e4m3 has three bits of fraction, and its smallest step is 2^-9.
    scale = in_blocks(lambda b: b.abs().max() / 448, exact, 128)
    fp8_step = (exact.abs() / scale).log2().floor().clamp(min=-6).exp2() / 8 * scale
    for name, spacing in [("int4", step), ("fp8", fp8_step)]:
        packed = qk.quantize(weight, name)
        assert packed.shape == (n, k) and packed.format == name
        assert packed.dequantize().dtype == dtype
        error = packed.dequantize(torch.float32).cpu().double() - exact
        assert (error.abs() <= spacing / 2 * 1.001).all()


@pytest.mark.parametrize("format", FORMATS)
def test_large_weights_and_stacks_are_their_parts(device, format):
    stack = varied(3, 2176, 2688, device=device)
    parts = torch.stack([qk.quantize(matrix, format).dequantize() for matrix in stack])
    packed = qk.quantize(stack, format)
    assert_same_bits(packed.dequantize(), parts)
    assert_same_bits(qk.quantize(stack.flatten(0, 1), format).dequantize(), parts.flatten(0, 1))
    assert packed.nbytes < stack.nbytes * {"fp8": 0.51, "int4": 0.27}[format]


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_a_nan_stays_in_its_block(device, format):
    weight = varied(256, 256, device=device)
    weight[:128, :128], weight[200, 200] = 0, torch.nan
    packed = qk.quantize(weight, format)
    values = packed.dequantize()
    assert not values[:128, :128].any() and values[200, 200].isnan()
    assert values[:128].isfinite().all() and values[:, :128].isfinite().all()
    out = qk.gemm(randn(3, 256, device=device), packed)
    assert out[:, 200].isnan().all() and out[:, :128].isfinite().all()


@pytest.mark.parametrize("format", FORMATS)
def test_any_layout_packs_alike_and_a_weight_moves(device, format):
    weight = varied(130, 200, device=device)
    packed = qk.quantize(weight, format)
    for other in (shifted(weight, 1, 3), weight.T.contiguous().T, torch.nn.Parameter(weight)):
        assert_same_bits(qk.quantize(other, format).dequantize(), packed.dequantize())
    assert_same_bits(copy.deepcopy(packed).to("cpu").dequantize(), packed.dequantize().cpu())


@given(
    m=st.sampled_from([0, 1, 3, 16, 17, 40, 100, 300]),
    n=st.sampled_from([0, 1, 24, 130, 300]),
    k=st.sampled_from([0, 1, 31, 96, 200, 1024, 2100]),
    dtype=st.sampled_from(FLOATS),
    format=st.sampled_from(FORMATS),
)
def test_products_match_fp64(device, m, n, k, dtype, format):
    a, residual, bias = (randn(*s, dtype=dtype, device=device) for s in [(m, k), (m, n), (n,)])
    b, c, d = (qk.quantize(varied(r, k, dtype=dtype, device=device), format) for r in (n, n, 8))
    values = [weight.dequantize() for weight in (b, c, d)]
    assert_rounded(qk.gemm(shifted(a), b, bias), *reference.gemm(a, values[0], bias))
    assert_rounded(qk.gemm(a, b, out_dtype=torch.float32), *reference.gemm(a, values[0]))
    assert_rounded(qk.gemm_add(a, b, residual), *reference.gemm(a, values[0], residual))
    assert_rounded(qk.gemm_swiglu(a, b, c), *reference.swiglu(a, *values[:2]))
    assert_rounded(torch.cat(qk.gemm_qkv(a, b, c, d), 1), *reference.gemm(a, torch.cat(values)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "scale", [1, 0.3, -0.0713, 1.9961, 0, 2.0**-116, 1.99 * 2.0**117, 1.5 * 2.0**119]
)
def test_every_fp8_code_has_its_value(device, dtype, scale):
    codes = torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn)[:, None]
    ones = torch.ones(256, 1, dtype=dtype, device=device)
    scales = torch.full((2, 1), scale, dtype=torch.float32, device=device)
    packed = dataclasses.replace(qk.quantize(ones, "fp8"), codes=codes, scales=scales)
    expected = (codes.float() * scales[0]).to(dtype).T
    torch.testing.assert_close(qk.gemm(ones[:1], packed), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_bits_of_the_unpacked_product_in_any_batch(device, dtype, format):
    a = randn(300, 1024, dtype=dtype, device=device)
    packed = qk.quantize(varied(264, 1024, dtype=dtype, device=device), format)
    expected = qk.gemm(a, packed.dequantize())
    for rows in (1, 2, 9, 17, 40, 100, 300):
        assert_same_bits(qk.gemm(a[-rows:], packed), expected[-rows:])


def test_one_call_may_mix_formats(device):
    a, bias = randn(2, 5, 256, device=device), randn(3 * 64, device=device)
    plain = [varied(64, 256, device=device) for _ in range(3)]
    mixed = [qk.quantize(plain[0], "fp8"), qk.quantize(plain[1], "int4"), plain[2]]
    values = [mixed[0].dequantize(), mixed[1].dequantize(), plain[2]]
    expected = reference.gemm(a, torch.cat(values), bias)
    assert_rounded(torch.cat(qk.gemm_qkv(a, *mixed, bias), -1), *expected)
    assert_rounded(qk.gemm_swiglu(a, *mixed[1:]), *reference.swiglu(a, *values[1:]))


@settings(max_examples=30)
@given(
    tokens=st.sampled_from([0, 1, 7, 40, 90, 300, 600]),
    sizes=st.sampled_from([(512, 256), (256, 128), (200, 75), (24, 192)]),
    dtype=st.sampled_from(FLOATS),
    formats=st.tuples(st.sampled_from(FORMATS), st.sampled_from(FORMATS)),
)
def test_experts_match_fp64(device, tokens, sizes, dtype, formats):
    x, *stacks, ids, weights = block(tokens, 6, 2, *sizes, dtype, device, "skewed")
    packed = [
        qk.quantize(varied(*stack.shape, dtype=dtype, device=device), format)
        for stack, format in zip(stacks, formats, strict=True)
    ]
    expected = reference.experts(x, *(stack.dequantize() for stack in packed), ids, weights)
    assert_rounded(qk.experts(x, *packed, ids, weights), *expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_token_alone_has_its_bits_in_a_batch_of_real_sized_experts(cuda, format, dtype):
    x, *stacks, ids, weights = block(70, 16, 8, 2048, 768, dtype, cuda)
    packed = [qk.quantize(stack, format) for stack in stacks]
    alone = qk.experts(x[:1], *packed, ids[:1], weights[:1])
    exact = reference.experts(x[:1], *(p.dequantize() for p in packed), ids[:1], weights[:1])
    assert_rounded(alone, *exact)
    for rows in (5, 20, 70):
        assert_same_bits(qk.experts(x[:rows], *packed, ids[:rows], weights[:rows])[:1], alone)


def every_product(x, weight, gate_up, down, ids, shares):
    q, k, v = qk.gemm_qkv(x, weight, weight, weight)
    x = qk.gemm_add(qk.gemm_swiglu(q, weight, weight), weight, k)
    return qk.experts(qk.gemm(x, weight), gate_up, down, ids, shares), v


def packed_operands(format, device, dtype):
    x, *stacks, ids, shares = block(9, 4, 2, 128, 32, dtype, device)
    plain = randn(128, 128, dtype=dtype, device=device) / 11, *stacks
    return x, [qk.quantize(weight, format) for weight in plain], (ids, shares)


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_reach_the_activations(device, format):
    x, packed, chosen = packed_operands(format, device, torch.float32)
    weight, gate_up, down = (weight.dequantize().double() for weight in packed)
    exact = x.double().requires_grad_()
    q = exact @ weight.T
    inner = (F.silu(q @ weight.T) * (q @ weight.T)) @ weight.T + q
    out = reference.experts(inner @ weight.T, gate_up, down, *chosen)[0]
    (out * q).sum().backward()
    torch.mul(*every_product(x.requires_grad_(), *packed, *chosen)).sum().backward()
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=0, atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_compiled_they_give_the_eager_bits_and_gradients(device, format):
    x, packed, chosen = packed_operands(format, device, torch.bfloat16)
    results = []
    compiled = torch.compile(every_product, fullgraph=True, backend="aot_eager")
    for function in (every_product, compiled):
        out, _ = function(x.requires_grad_(), *packed, *chosen)
        results.append((out.detach(), *torch.autograd.grad(out.sum(), x)))
    (out, grad), (compiled_out, compiled_grad) = results
    assert_same_bits(compiled_out, out)
    torch.testing.assert_close(compiled_grad, grad, rtol=0, atol=2**-5 * grad.abs().max().item())


@pytest.mark.parametrize("format", FORMATS)
def test_in_a_graph(cuda, format):
    x, packed, chosen = packed_operands(format, cuda, torch.bfloat16)
    graph, (out, _) = captured(lambda: every_product(x, *packed, *chosen))
    x.normal_()
    graph.replay()
    assert_same_bits(out, every_product(x, *packed, *chosen)[0])


def test_wrong_arguments_are_named(device):
    weight, a = varied(8, 64, device=device), randn(2, 64, device=device)
    packed = qk.quantize(weight, "int4")
    for message, call in {
        "format must": lambda: qk.quantize(weight, "int8"),
        "weight must be a tensor of": lambda: qk.quantize(weight.int(), "fp8"),
        r"weight must be \[N, K\]": lambda: qk.quantize(weight[0], "fp8"),
        "b must have": lambda: qk.gemm(a[:, :60], packed),
        "up_weight must": lambda: qk.gemm_swiglu(a, packed, weight[:1]),
        "codes must hold data": lambda: qk.gemm(a, packed.to("meta")),
        "scales must": lambda: qk.gemm(a, dataclasses.replace(packed, scales=packed.scales[1:])),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("m", "n"), [(1, 4096), (1, 12000), (7, 40000), (16, 24000), (60, 6000), (300, 9000)]
)
def test_many_calls_beside_other_work_agree(cuda, format, m, n):
    """A stage that is freed too early shows only now and then."""
    a, weight = randn(m, 6144, device=cuda), qk.quantize(varied(n, 6144, device=cuda), format)
    expected, other = qk.gemm(a, weight.dequantize()), torch.cuda.Stream()
    noise, differing = (
        torch.empty(1 << 26, device=cuda),
        torch.zeros_like(expected, dtype=torch.bool),
    )
    other.wait_stream(torch.cuda.current_stream())  # `noise` may lie where other tensors did
    for _ in range(500):
        with torch.cuda.stream(other):
            noise.add_(1)
        differing |= qk.gemm(a, weight) != expected
    torch.cuda.synchronize()
    assert not differing.any()
