import functools
import inspect

import accelerate
import kernels
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .helpers import assert_same_bits, run_on_two_ranks
from .models import passages, prompts, small_qwen3
from .package import BACKEND, REPO_ID, qk
from .swapping import on_every_module, run_counting_our_ops, swap

# Of two layers: four norms, four attention projections and the MLP in each, then a norm and a head.
OPS_OF_A_FORWARD = {"rmsnorm_new": 9, "gemm": 11, "gemm_swiglu": 2}


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))


def test_our_kernels_run_and_give_the_models_logits_and_gradients(device):
    model, inputs = small_qwen3(device, attention_bias=True), prompts([7, 4], device)
    expected = logits_and_gradients(model, inputs)
    actual, ops = run_counting_our_ops(lambda: logits_and_gradients(swap(model), inputs))
    assert ops == OPS_OF_A_FORWARD
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-3)


def test_the_hubs_own_repository_class(device):
    if BACKEND:
        pytest.skip("LayerRepository cannot ask a CUDA build of torch for a CPU build")
    if kernels.__version__.startswith("0.16."):
        pytest.skip("it would look the version up on the Hub, even for a local build")
    arguments = f"{REPO_ID!r}, layer_name=name, version=1, trust_remote_code=True"
    hub = f"__import__('kernels').LayerRepository({arguments})"
    model = swap(small_qwen3(device), lambda code: code.replace("qk.layers.Repository(name)", hub))
    assert run_counting_our_ops(lambda: model(**prompts([3], device)))[1] == OPS_OF_A_FORWARD


def test_torch_compile(device):
    model, inputs = swap(small_qwen3(device)), prompts([7], device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = logits_and_gradients(model, inputs)
    torch.testing.assert_close(
        logits_and_gradients(compiled, inputs), expected, atol=5e-5, rtol=1e-3
    )
    _, ops = run_counting_our_ops(lambda: compiled(**inputs))
    assert {name: ops[name] for name in OPS_OF_A_FORWARD} == OPS_OF_A_FORWARD


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16])
def test_output_dtypes_under_autocast(device, weights, activations):
    x = torch.randn(3, 128, device=device).to(activations)

    def outputs(model):
        layer = model.model.layers[0]
        with torch.autocast(device, torch.bfloat16):
            return [
                module(x) for module in (layer.input_layernorm, layer.mlp, layer.self_attn.q_proj)
            ]

    model = small_qwen3(device, weights)
    torch.testing.assert_close(outputs(model), outputs(swap(model)), atol=0.05, rtol=0.02)


def test_an_mlp_still_calls_its_adapters_hooks_and_other_activations(device):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = small_qwen3(device, num_hidden_layers=3)
    first, second, third = (layer.mlp for layer in model.model.layers)
    first.gate_proj.__class__ = Doubled
    second.down_proj.register_forward_hook(lambda module, args, out: -out)
    third.act_fn = torch.nn.GELU()
    inputs = prompts([5], device)
    expected = model(**inputs).logits
    torch.testing.assert_close(swap(model)(**inputs).logits, expected, atol=5e-5, rtol=0)


def negate(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: -forward(x))


@pytest.mark.parametrize("part", ["gate_proj", "up_proj", "down_proj", "act_fn", ""])
@pytest.mark.parametrize("steps", ["wrap, swap", "swap, wrap"])
def test_a_wrapped_forward_still_runs(device, part, steps):
    model, original, inputs = small_qwen3(device), small_qwen3(device), prompts([5], device)
    negate(original.model.layers[1].mlp.get_submodule(part))
    for step in steps.split(", "):
        swap(model) if step == "swap" else negate(model.model.layers[1].mlp.get_submodule(part))
    logits, ops = run_counting_our_ops(lambda: model(**inputs).logits)
    torch.testing.assert_close(logits, original(**inputs).logits, atol=5e-5, rtol=0)
    assert ops["gemm_swiglu"] >= 1


@pytest.mark.parametrize("path", ["mlp", "mlp.up_proj", "mlp.act_fn", "input_layernorm"])
def test_a_forward_replaced_on_the_class_still_runs(device, path, monkeypatch):
    model, inputs = small_qwen3(device), prompts([5], device)
    cls = type(model.model.layers[0].get_submodule(path))
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(forward)(lambda m, x: -forward(m, x)))
    expected = model(**inputs).logits
    torch.testing.assert_close(swap(model)(**inputs).logits, expected, atol=5e-5, rtol=0)


def test_offloading_after_the_swap_and_before_it(device):
    inputs = prompts([5], device)
    expected = small_qwen3(device)(**inputs).logits
    after = accelerate.cpu_offload(swap(small_qwen3(device)), torch.device(device))
    before = accelerate.cpu_offload(small_qwen3(device), torch.device(device))
    # Its parameters are on the meta device now, so kernelize has to be told the true one.
    told = f"device={device!r}, mode="
    swap(
        before, lambda code: code.replace("model.device.type", repr(device)).replace("mode=", told)
    )
    for model in (after, before):
        torch.testing.assert_close(model(**inputs).logits, expected, atol=5e-5, rtol=0)


def test_can_replace_as_the_condition_of_a_class(device, monkeypatch):
    if "condition" not in inspect.signature(kernels.replace_kernel_forward_from_hub).parameters:
        pytest.skip("needs a kernels with conditions")
    model, inputs = small_qwen3(device), prompts([5], device)
    negate(model.lm_head)
    expected = model(**inputs).logits
    for module in model.modules():  # so that the condition ends with the test
        monkeypatch.setattr(type(module), "kernel_condition", None, raising=False)
    condition = "(cls, name, condition=qk.layers.can_replace)"
    swap(model, lambda code: on_every_module(code).replace("(cls, name)", condition))
    logits, ops = run_counting_our_ops(lambda: model(**inputs).logits)
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
    assert ops == OPS_OF_A_FORWARD | {"gemm": 10}


def test_generate_on_a_swapped_model(device):
    model, inputs = swap(small_qwen3(device)), prompts([5], device)
    assert_same_bits(
        qk.generate(model, **inputs, max_new_tokens=6), model.generate(**inputs, max_new_tokens=6)
    )


def test_tensor_parallelism(tmp_path):
    small_qwen3("cpu", attention_bias=True).save_pretrained(tmp_path)
    run_on_two_ranks("tests.tensor_parallel", tmp_path)


@pytest.mark.download
def test_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    ids = passages(tokenizer)
    with torch.no_grad():
        exact = model(ids).logits
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        theirs = model(ids).logits
        swap(
            model,
            lambda code: code.replace("qwen3.modeling_qwen3", "llama.modeling_llama").replace(
                "Qwen3MLP, Qwen3RMSNorm", "LlamaMLP as Qwen3MLP, LlamaRMSNorm as Qwen3RMSNorm"
            ),
        )
        ours, ops = run_counting_our_ops(lambda: model(ids).logits)
    assert ops == {"rmsnorm_new": 61, "gemm_new": 151, "gemm_swiglu": 30}
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0])
