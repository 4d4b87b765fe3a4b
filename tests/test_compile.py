"""A compiled call does what the eager one does. Needs no transformers, so it runs on any torch.

Compiling is slow, so each compiled function holds many cases.
"""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile

from .helpers import assert_same_bits, randn
from .package import qk

HEADS, KV_HEADS, HEAD_DIM, WIDTH = 4, 2, 16, 64


@pytest.fixture(autouse=True)
def fresh_compiler():
    """torch's caches of graphs are keyed on our operations' names, and not on their code.
    Inductor's search for vector instructions takes longer than all that is compiled here."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def assert_all_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted)


def inputs(device, batch=5):
    """x, a norm's weight, a product's weight, and slots."""
    shapes = (batch, WIDTH), (WIDTH,), (WIDTH, WIDTH)
    x, weight, b = (randn(*shape, device=device) for shape in shapes)
    return x, weight, b / 8, torch.arange(batch, device=device) + 3


def caches(*leading, batch=5, capacity=16, device):
    return randn(*leading, batch, KV_HEADS, capacity, HEAD_DIM, device=device)


def append(x, weight, k_cache, v_cache, slots, eps=1e-6, pages=None):
    """With `pages`, the angles are fp32."""
    q = x.unflatten(1, (HEADS, HEAD_DIM))
    k, v, norm = q[:, :KV_HEADS], q[:, KV_HEADS:], weight[:HEAD_DIM]
    cos, sin = (q if pages is None else q.float()).unbind(1)[:2]
    return qk.qk_norm_rope(q, k, v, norm, norm, cos, sin, k_cache, v_cache, slots, eps, pages=pages)


def every_operation(x, weight, b, slots, k_cache, v_cache, step):
    normed, summed = qk.add_rmsnorm(qk.rmsnorm(x, weight), x, weight)
    projected = qk.gemm_qkv(normed, b, b[:32], b[32:])[0]
    q = append(projected, weight, k_cache, v_cache, slots)
    q = qk.decode_attention(q, k_cache, v_cache, slots)
    table = (slots - 3).view(-1, 1).int()
    q = append(q.flatten(1), weight, k_cache, v_cache, slots - 3, pages=table[:, 0].flip(0))
    starts = torch.arange(x.shape[0] + 1, device=x.device)
    attended = qk.attention(q, k_cache, v_cache, slots, page_table=table, query_starts=starts)
    attended = attended.flatten(1)
    hidden = qk.gemm_add(qk.gemm_swiglu(attended, b, b), b, summed)
    qk.rmsnorm(hidden, weight, out=hidden)
    logits = torch.empty_like(x, dtype=torch.float32)
    qk.gemm(hidden, b, weight, out=logits, out_dtype=torch.float32)
    drawn = qk.sample(
        logits, top_k=slots, top_p=0.9, seeds=slots, offsets=step, return_logprob=True
    )
    return logits, *drawn, qk.top_k_sampling_from_probs(logits, 1, seeds=slots)


def test_every_operation(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(every_operation, backend=counter, fullgraph=True)
    for step, batch in enumerate((5, 7, 9)):  # the second call makes both symbolic
        arguments = *inputs(device, batch), *(caches(batch=batch, device=device) for _ in "kv")
        copies = [argument.clone() for argument in arguments]
        assert_all_same_bits(compiled(*copies, step), every_operation(*arguments, step))
        assert_all_same_bits(copies, arguments)
    assert counter.frame_count == 2


def write_into_views(x, weight, b, slots, layer, outs, rows, kv, keys, values, token_major):
    batch = x.shape[0]
    qk.gemm(x, b, out=outs[1])
    qk.rmsnorm(outs[1], weight, out=outs[2])
    qk.rmsnorm(outs[2], weight, out=outs[2])
    qk.ops.rmsnorm(outs[4], x, weight, 1e-6)
    qk.gemm(x, b, out=rows[batch : 2 * batch])
    qk.rmsnorm(x, weight, out=rows[2 * batch + 1 :][:batch])
    qk.gemm(x, b[:16], out=rows[:batch, 16:32])
    append(x, weight, kv[0], kv[1], 7 * slots - 25)  # some fall outside
    append(x, weight, kv[1], kv[0], slots, pages=slots % 4 - 1)  # into what was just written
    append(x, weight, keys[layer], values[layer].neg_(), slots)
    append(x, weight, keys[3:].flatten(0, 1), values[:2].flatten(0, 1), slots, pages=slots)
    append(x, weight, *token_major.transpose(1, 3).unbind(2), -slots)  # all fall outside
    append(x, weight, *token_major[1:].transpose(1, 3).unbind(2), slots, pages=slots % 2)
    inner = qk.rmsnorm(outs, weight)
    qk.gemm(x, b, out=inner[3])
    # The compiler drops this clone, and may then write where the product reads.
    normed = qk.rmsnorm(x, weight)
    return inner, qk.gemm(normed, b, out=normed.clone())


@pytest.mark.parametrize(
    ("backend", "dynamic", "mode"),
    [
        ("inductor", False, torch.inference_mode),
        ("inductor", True, torch.no_grad),
        ("aot_eager", False, torch.no_grad),
        ("aot_eager", True, torch.inference_mode),
    ],
)
def test_writes_into_views_land_where_eager_ones_do(device, backend, dynamic, mode):
    compiled = torch.compile(write_into_views, backend=backend, fullgraph=True, dynamic=dynamic)
    # Each buffer starts inside its storage, and at another place in each call.
    for skipped, batch, layer in [(1, 5, 2), (2, 5, 2), *[(3, 7, 2)] * dynamic]:
        storages = [
            randn(8, batch, WIDTH, device=device),
            randn(4 * batch, WIDTH, device=device),
            *(caches(layers, batch=batch, device=device) for layers in (5, 8, 8)),
            randn(batch + 3, 16, 2, KV_HEADS, HEAD_DIM, device=device),
        ]
        expected, arguments = [storage.clone() for storage in storages], inputs(device, batch)
        with mode():
            results = [
                function(*arguments, layer, *(t[skipped:][: len(t) - 3] for t in tensors))
                for function, tensors in [(compiled, storages), (write_into_views, expected)]
            ]
        assert_all_same_bits(storages, expected)
        assert_all_same_bits(*results)


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_made_outside_and_no_copy_of_a_cache(device, dynamic):
    def step(x, weight, slots, k_cache, v_cache, kv):
        append(x, weight, k_cache, v_cache, slots)
        return qk.decode_attention(append(x, weight, kv[0], kv[1], slots), kv[0], kv[1], slots)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    x, weight, _, slots = inputs(device)
    layers, kv = caches(3, 2, capacity=4096, device=device), caches(2, capacity=4096, device=device)
    expected = layers.clone(), kv.clone()
    for layer in (1, 2, 0):
        attended = compiled(x, weight, slots, *layers[layer], kv)
        assert_same_bits(attended, step(x, weight, slots, *expected[0][layer], expected[1]))
        assert_all_same_bits((layers, kv), expected)

    version = kv._version
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        compiled(x, weight, slots, *layers[0], kv)
    assert kv._version > version
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profiled.events()]
    assert 0 < max(sizes) < kv[0].nbytes


def test_floats_vary_within_one_graph(device):
    def step(x, weight, slots, kv, a, b, c):
        out = qk.rmsnorm(x, weight, a, out=torch.empty_like(x))
        normed, _ = qk.add_rmsnorm(qk.rmsnorm(out, weight, b), x, weight, c)
        q = append(normed, weight, kv[0], kv[1], slots, a)
        logits = qk.attention(q, kv[0], kv[1], slots, scale=b).flatten(1)
        return qk.sample(logits, temperature=a, top_p=b, min_p=c, seeds=slots, return_logprob=True)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    x, weight, _, slots = inputs(device)
    arguments = x, weight, slots, caches(2, device=device)
    for i in range(20):
        floats = 0.3 + i / 7, 0.99 - i / 41, 0.01 + i / 97
        assert_all_same_bits(compiled(*arguments, *floats), step(*arguments, *floats))
    assert counter.frame_count == 1
    with pytest.raises(RuntimeError, match=r"top_p must be from 0 to 1, got 1\.5"):
        compiled(*arguments, 0.7, 1.5, 0.1)


def test_a_cuda_graph_does_not_freeze_a_float(cuda):
    def step(x, weight, seeds, temperature):
        logits = qk.rmsnorm(x, weight, 1e-6)
        return qk.sample(logits, temperature=temperature, seeds=seeds, return_logprob=True)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=True)
    x, weight, _, seeds = inputs(cuda)
    for i in range(5):
        arguments = x, weight, seeds, 0.3 + i / 7
        assert_all_same_bits(compiled(*arguments), step(*arguments))


def test_gradients_with_repeated_arguments_and_torchs_generator(device):
    leaves = [t.float().requires_grad_() for t in inputs(device)[:3]]

    def forward(x, weight, b, eps):
        hidden = qk.rmsnorm(qk.add_rmsnorm(x, x, weight, eps)[0], qk.rmsnorm(weight, weight), eps)
        logits = qk.gemm_swiglu(qk.gemm_add(hidden, b, hidden), b, b) + qk.gemm(b, b)[0]
        return logits.square().mean(), qk.sample(logits, temperature=100.0)

    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True, dynamic=True)
    (_, first), (loss, second) = compiled(*leaves, 1e-6), compiled(*leaves, 0.5)
    assert not torch.equal(first, second)
    expected = torch.autograd.grad(forward(*leaves, 0.5)[0], leaves)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


def test_what_has_no_gradient_compiles_and_raises_in_the_backward(device):
    def forward(x, weight, seeds):
        out = torch.empty_like(x)
        qk.ops.rmsnorm(out, x, weight, 1e-6)
        return out, qk.sample(x * weight, seeds=seeds, return_logprob=True)[1]

    x, weight, _, seeds = inputs(device)
    arguments = x, weight.requires_grad_(), seeds
    results = torch.compile(forward, backend="aot_eager", fullgraph=True)(*arguments)
    assert_all_same_bits(results, forward(*arguments))
    with pytest.raises(RuntimeError, match="has no gradient"):
        results[0].sum().backward()
