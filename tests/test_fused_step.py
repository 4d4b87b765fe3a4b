"""A decoding step's few launches give the bits of a prefill's many, and serve the next call."""

import copy
import gc
import itertools
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .helpers import HALVES, assert_same_bits, randn
from .launches import HOPPER, kernels_run
from .models import DETAILED, prompts, small_qwen3
from .package import qk


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_a_norm_inside_a_product_has_the_bits_of_rmsnorm(cuda, dtype, format):
    if not HOPPER:
        pytest.skip("only Hopper's kernel takes a norm in")
    sizes = [(8, 256), (1, 1024), (6, 1024), (4, 1280), (2, 2560), (1, 4096), (1, 6144)]
    sizes += [] if format else [(3, 64), (5, 192), (2, 320), (1, 576)]
    for (m, k), n, gated in itertools.product(sizes, [40, 12000], [False, True]):
        x, norm, *weights = (
            randn(*s, dtype=dtype, device=cuda) for s in [(m, k), (k,), (n, k), (n, k)]
        )
        weights = [qk.quantize(w / 32, format) if format else w / 32 for w in weights[: 1 + gated]]
        expected = qk.rmsnorm(x, norm, 1e-5)
        product = (qk.gemm_swiglu if gated else qk.gemm)(expected, *weights)
        out, normed = torch.empty_like(product), torch.empty_like(x)
        parts = (
            ([w.codes for w in weights], [w.scales for w in weights], 128)
            if format
            else (weights, [], 0)
        )
        assert qk.ops.gemm_normed(out, normed, x, norm, 1e-5, *parts, gated, None)
        assert_same_bits(normed, expected)
        assert_same_bits(out, product)


@pytest.mark.parametrize("lengths", [[126], [510, 1], [2300, 40, 1022], [1200, 600] + [14] * 80])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 48), (10, 2, 128), (20, 1, 64)])
def test_attention_that_stores_and_folds_by_itself(cuda, lengths, heads, kv_heads, head_dim):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    model, inputs = small_qwen3(cuda, torch.bfloat16, **sizes), prompts(lengths, cuda)
    decoded = qk.generate(model, **inputs, max_new_tokens=5, **DETAILED)
    for step in (1, 4):
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, step), value=1)
        text = decoded.sequences[:, : mask.shape[1]]
        prefilled = qk.generate(model, text, attention_mask=mask, max_new_tokens=1, **DETAILED)
        assert_same_bits(decoded.logits[step], prefilled.logits[0])


@pytest.mark.parametrize("length", [20, 1500])
def test_a_layer_is_five_launches_and_a_step_has_none_of_torchs(cuda, length):
    layers, steps = 3, 4
    model = small_qwen3(cuda, torch.bfloat16, hidden_size=256, num_hidden_layers=layers)
    inputs = prompts([length], cuda)
    names = kernels_run(
        lambda: qk.generate(model, **inputs, max_new_tokens=1 + steps, do_sample=True)
    )
    starts = [index for index, name in enumerate(names) if "Embed" in name]
    step = [name for name in names[starts[-2] : starts[-1]] if not name.startswith("Memcpy")]
    assert len(starts) == 1 + steps and all("qk::" in name for name in step)
    norms = 0 if HOPPER else 2 * layers + 1
    # Besides the layers: the embedding, the head, the sampler and the counters.
    assert len(step) == 5 * layers + 4 + norms, step


def recordings_made(call):
    module = sys.modules[f"{qk.__name__}._engine.loop"]
    with mock.patch.object(module, "Recording", wraps=module.Recording) as recording:
        call()
    return recording.call_count


def test_a_second_call_records_nothing(cuda):
    model = small_qwen3(cuda, torch.bfloat16)
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 2,
        "eos_token_id": 512,
        "presence_penalty": 1.0,
    }
    calls = [partial(qk.generate, model, **prompts([n], cuda), **options) for n in (30, 30, 41)]
    assert [recordings_made(call) for call in calls] == [1, 0, 0]


def test_each_call_follows_what_has_changed_since_the_last(cuda):
    model, inputs = small_qwen3(cuda, torch.bfloat16), prompts([30, 9], cuda)
    layer = model.model.layers[1]
    options = {"max_new_tokens": 6, "do_sample": True, "seeds": [1, 2], "output_logprobs": True}
    down = layer.mlp.down_proj
    for change in (
        lambda: None,
        lambda: down.weight.data.mul_(2),
        lambda: setattr(down, "weight", torch.nn.Parameter(down.weight.flip(0))),
        lambda: setattr(down.weight, "data", down.weight.data.T.contiguous().T),
        lambda: setattr(down.weight, "data", down.weight.data.contiguous()),
        lambda: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda: setattr(layer.self_attn, "scaling", 0.4),
        lambda: setattr(model.model.rotary_emb, "attention_scaling", 1.3),
        lambda: model.model.rotary_emb.inv_freq.mul_(3),
        lambda: options.update(temperature=0.5),
        lambda: options.update(presence_penalty=1.0),
        lambda: options.update(presence_penalty=3.0, seeds=[5, 6]),
        lambda: inputs.update(prompts([11, 25], cuda)),
        lambda: model.half(),
    ):
        change()
        again, fresh = (qk.generate(m, **inputs, **options) for m in (model, copy.deepcopy(model)))
        assert torch.equal(again.sequences, fresh.sequences)
        assert_same_bits(again.logprobs, fresh.logprobs)
    with torch.inference_mode():
        qk.generate(model, **inputs, **options)
    assert torch.equal(qk.generate(model, **inputs, **options).sequences, fresh.sequences)


def test_what_is_kept_holds_no_weights_and_goes_with_the_model(cuda):
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = small_qwen3(cuda, torch.bfloat16, intermediate_size=1 << 16)
    qk.generate(model, **prompts([30], cuda), max_new_tokens=4)
    model.cpu()
    assert 0 < torch.cuda.memory_allocated() - before < 4 << 20
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_model_that_is_freed_during_a_trace_stays_out_of_it(cuda, mode):
    models = [small_qwen3(cuda, torch.bfloat16)]
    qk.generate(models[0], **prompts([30], cuda), max_new_tokens=4)

    def double(x):
        models.clear()
        gc.collect()
        return x * 2

    graph = make_fx(double, tracing_mode=mode)(torch.ones(1)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.mul.Tensor
    ]
