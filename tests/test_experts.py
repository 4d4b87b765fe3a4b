"""`route` and `experts`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from . import reference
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
from .package import qk


def block(tokens, count, top_k, hidden, width, dtype, device, routing="even"):
    """The arguments of `experts`."""
    x = randn(tokens, hidden, dtype=dtype, device=device)
    gate_up = randn(count, 2 * width, hidden, dtype=dtype, device=device) / hidden**0.5
    down = randn(count, hidden, width, dtype=dtype, device=device) / width**0.5
    bias = {"even": 0, "skewed": 3, "same": 1e3}[routing] * torch.randn(count, device=device)
    ids = (torch.randn(tokens, count, device=device) + bias).topk(top_k).indices
    return x, gate_up, down, ids, torch.rand(tokens, top_k, device=device)


@given(
    count=st.integers(1, 300),
    share=st.floats(0, 1),
    rows=st.sampled_from([(), (0,), (37,), (2, 3)]),
    dtype=st.sampled_from(FLOATS),
    normalize=st.booleans(),
    layout=st.sampled_from([torch.clone, shifted, spaced]),
)
def test_route_matches_fp64(device, count, share, rows, dtype, normalize, layout):
    logits = (randn(*rows, count, dtype=dtype, device=device) * 8).round() / 4  # with many ties
    top_k = max(1, round(share**3 * count))
    ids, weights = qk.route(layout(logits), top_k, normalize=normalize)
    expected_ids, exact = reference.route(logits, top_k, normalize)
    assert ids.dtype == torch.int64 and torch.equal(ids, expected_ids)
    assert weights.dtype == torch.float32
    assert_rounded(weights, exact, exact * 2**-18)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_row_of_logits_gets_distinct_valid_ids(device, bad):
    logits = randn(5, 128, device=device)
    clean = qk.route(logits, 8)
    logits[2] = bad
    ids, weights = qk.route(logits, 8)
    assert len(set(ids[2].tolist()) & set(range(128))) == 8 and weights[2].isnan().all()
    for actual, expected in zip((ids, weights), clean, strict=True):
        assert_same_bits(actual[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


@given(
    tokens=st.sampled_from([0, 1, 2, 7, 33, 150, 600]),
    count=st.sampled_from([1, 3, 16, 130]),
    top_k=st.integers(1, 8),
    hidden=st.sampled_from([1, 24, 67, 256]),
    width=st.sampled_from([1, 40, 75, 128]),
    dtype=st.sampled_from(FLOATS),
    routing=st.sampled_from(["even", "skewed", "same"]),
)
def test_experts_match_fp64(device, tokens, count, top_k, hidden, width, dtype, routing):
    given = block(tokens, count, min(top_k, count), hidden, width, dtype, device, routing)
    assert_rounded(qk.experts(*given), *reference.experts(*given))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", HALVES)
def test_a_token_has_the_same_bits_in_any_batch(device, dtype):
    x, gate_up, down, ids, weights = block(1500, 32, 4, 256, 128, dtype, device, "skewed")
    whole = qk.experts(x, gate_up, down, ids, weights)
    assert_rounded(whole, *reference.experts(x, gate_up, down, ids, weights))
    for count in (1, 2, 9, 70, 200, 400):
        rows = torch.randperm(len(x), device=device)[:count]
        assert_same_bits(qk.experts(x[rows], gate_up, down, ids[rows], weights[rows]), whole[rows])


@pytest.mark.parametrize("tokens", [1, 40])
def test_any_layout_gives_the_same_bits(device, tokens):
    x, gate_up, down, ids, weights = given = block(tokens, 6, 2, 64, 32, torch.bfloat16, device)
    expected = qk.experts(*given)
    for layout in (shifted, spaced, lambda t: t.mT.contiguous().mT, lambda t: shifted(t, 0, 8)):
        actual = qk.experts(layout(x), layout(gate_up), layout(down), ids, layout(weights))
        assert_same_bits(actual, expected)
    for other in (ids.int(), ids.to(torch.uint8), ids.T.contiguous().T):
        assert_same_bits(qk.experts(x, gate_up, down, other, weights), expected)
    assert_same_bits(qk.experts(x[None], gate_up, down, ids[None], weights[None]), expected[None])
    rounded = weights.bfloat16()
    assert_same_bits(*(qk.experts(x, gate_up, down, ids, w) for w in (rounded, rounded.float())))
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(qk.experts(x.float(), gate_up.float(), down, ids, weights), expected)


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bad", [-1, 32, 2**32])
def test_an_id_out_of_range_gives_nan_for_its_token_alone(device, tokens, dtype, bad):
    x, gate_up, down, ids, weights = block(tokens, 32, 2, 64, 32, dtype, device)
    expected = reference.experts(x[1:], gate_up, down, ids[1:], weights[1:])
    ids[0, 1] = bad
    actual = qk.experts(x, gate_up, down, ids, weights)
    assert actual[0].isnan().all()
    assert_rounded(actual[1:], *expected)


def test_a_token_may_name_an_expert_twice(device):
    x, gate_up, down, ids, weights = block(50, 4, 3, 64, 32, torch.bfloat16, device)
    ids[:, 2] = ids[:, 0]
    given = x, gate_up, down, ids, weights
    assert_rounded(qk.experts(*given), *reference.experts(*given))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gate_up", lambda t: t[..., 1:]),
        ("gate_up", lambda t: t[:, 1:]),
        ("gate_up", lambda t: t[0]),
        ("gate_up", torch.Tensor.half),
        ("down", lambda t: t[1:]),
        ("down", lambda t: t.mT),
        ("down", lambda t: t.to("meta")),
        ("down", lambda t: qk.quantize(t[..., 1:], "int4")),
        ("ids", torch.Tensor.float),
        ("ids", lambda t: t[1:]),
        ("weights", lambda t: t[:, 1:]),
        ("weights", torch.Tensor.long),
    ],
)
def test_a_wrong_argument_is_named(device, name, change):
    names = "x", "gate_up", "down", "ids", "weights"
    given = dict(zip(names, block(5, 4, 2, 64, 32, torch.bfloat16, device), strict=True))
    with pytest.raises(RuntimeError, match=f"{name} must"):
        qk.experts(**given | {name: change(given[name])})


@pytest.mark.parametrize("top_k", [-1, 0, 5])
def test_a_wrong_top_k_is_named(device, top_k):
    with pytest.raises(RuntimeError, match="top_k must be from 1 to 4"):
        qk.route(randn(3, 4, device=device), top_k)


def mixture(route, experts, normalize):
    def run(x, router, gate_up, down):
        return experts(x, gate_up, down, *route(router, 2, normalize=normalize))

    return run


def exact_experts(*given):
    return reference.experts(*given)[0]


def gradients(function, grad, *inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    return torch.autograd.grad(function(*inputs), inputs, grad)


@settings(max_examples=25)
@given(
    tokens=st.sampled_from([1, 5, 90]),
    sizes=st.sampled_from([(64, 32), (19, 13)]),
    dtype=st.sampled_from(FLOATS),
    normalize=st.booleans(),
)
def test_gradients_match_fp64(device, tokens, sizes, dtype, normalize):
    x, gate_up, down, _, _ = block(tokens, 7, 2, *sizes, dtype, device)
    inputs, grad = (x, randn(tokens, 7, dtype=dtype, device=device), gate_up, down), x.flip(1)
    actual = gradients(mixture(qk.route, qk.experts, normalize), grad, *inputs)
    exact = mixture(reference.route, exact_experts, normalize)
    expected = gradients(exact, grad.double(), *(t.double() for t in inputs))
    # Each comes through several roundings, of terms that are about as large as the largest result.
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype == dtype
        slack = 8 * torch.finfo(dtype).eps * max(1, wanted.abs().max().item())
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=slack)


def test_gradients_of_an_empty_batch_are_zeros_and_second_ones_raise(device):
    x, gate_up, down, ids, weights = block(3, 4, 2, 16, 8, torch.bfloat16, device)
    qk.experts(x[:0], gate_up.requires_grad_(), down, ids[:0], weights[:0]).sum().backward()
    assert not gate_up.grad.any()
    out = qk.experts(x, gate_up, down, ids, weights)
    (first,) = torch.autograd.grad(out.sum(), gate_up, create_graph=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        first.sum().backward()


def test_compiled_they_give_the_eager_bits_and_gradients(device):
    eager = mixture(qk.route, qk.experts, normalize=True)
    compiled = torch.compile(eager, fullgraph=True, dynamic=True)
    for tokens in (3, 50):
        x, gate_up, down, _, _ = block(tokens, 7, 2, 64, 32, torch.bfloat16, device)
        inputs = x, randn(tokens, 7, device=device), gate_up, down
        trained = [t.detach().requires_grad_() for t in inputs]
        assert_same_bits(compiled(*trained).detach(), eager(*inputs))
        torch.testing.assert_close(gradients(compiled, x, *inputs), gradients(eager, x, *inputs))


@pytest.mark.parametrize("tokens", [1, 300])
def test_in_a_graph_they_follow_new_routings(cuda, tokens):
    run = mixture(qk.route, qk.experts, normalize=True)
    x, gate_up, down, _, _ = block(tokens, 16, 2, 128, 64, torch.bfloat16, cuda)
    inputs = x, randn(tokens, 16, device=cuda), gate_up, down
    graph, out = captured(lambda: run(*inputs))
    inputs[1].normal_()
    graph.replay()
    assert_same_bits(out, run(*inputs))


def test_the_last_of_131073_tokens_is_as_if_alone(cuda):
    require_gpu_memory(12)
    x, gate_up, down, ids, weights = block(131073, 16, 8, 2048, 64, torch.bfloat16, cuda)
    alone = qk.experts(x[-1:], gate_up, down, ids[-1:], weights[-1:])
    assert_same_bits(qk.experts(x, gate_up, down, ids, weights)[-1:], alone)
