"""On a model that someone has altered, generate gives transformers' text or refuses by name.

An alteration takes the model and pytest's monkeypatch, and may return another model.
"""

import copy
import functools
import sys

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as torch_module
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .helpers import FLOATS
from .models import DETAILED, Recorder, forced_logits, prompts, small_qwen3
from .package import qk
from .swapping import swap

LAYER = "model.layers.1"
ATTENTION, MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def at(path, change):
    """Calls `change` with a submodule."""

    def alter(model, patch):
        change(model.get_submodule(path))

    return alter


def setting(path, name, value):
    return at(path, lambda module: setattr(module, name, value))


def wrapped(path, name="forward"):
    return at(path, lambda module: setattr(module, name, doubled(getattr(module, name))))


def replaced_in(find, name):
    """Replaces a function of the class or Python module that `find` gives for the model."""

    def alter(model, patch):
        patch.setattr(find(model), name, doubled(getattr(find(model), name)))

    return alter


def replaced_on_class(path, name="forward"):
    return replaced_in(lambda model: type(model.get_submodule(path)), name)


def source_of(model):
    return sys.modules[type(model).__module__]


def subclassed(path, **members):
    return at(path, lambda m: setattr(m, "__class__", type("Custom", (type(m),), members)))


def biased(path):
    return at(
        path, lambda m: setattr(m, "bias", nn.Parameter(torch.randn_like(m.weight[:, 0]) * 2))
    )


def converted(path, *to):
    return at(path, lambda module: module.to(*to))


def after_swapping(alteration):
    return lambda model, patch: alteration(swap(model), patch)


def attention_registered(function, mask=masking_utils.sdpa_mask, name="custom"):
    def alter(model, patch):
        patch.setitem(transformers.AttentionInterface._global_mapping, name, function)
        if mask is not None:
            patch.setitem(transformers.AttentionMaskInterface._global_mapping, name, mask)
        model.config._attn_implementation = name

    return alter


def capped(module, q, k, v, mask, scaling, **kwargs):
    k, v = (t.repeat_interleave(module.num_key_value_groups, 1) for t in (k, v))
    scores = (q @ k.mT * scaling).tanh().masked_fill(~mask, -1e4)
    return (scores.softmax(-1) @ v).transpose(1, 2), None


def global_hook(hooks):
    return lambda model, patch: patch.setitem(hooks, -1, lambda *args: None)


def layers_reordered(model, patch):
    model.model.layers = model.model.layers[::-1]


def layers_reordered_and_renumbered(model, patch):
    layers_reordered(model, patch)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index


def function_as_activation(mlp):
    del mlp.act_fn
    mlp.act_fn = nn.functional.gelu


def offloaded(model, patch):
    return accelerate.cpu_offload(model, model.device)


def checkpointing(model, patch):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.eval()


def in_training(alteration):
    def alter(model, patch):
        alteration(model, patch)
        model.train()

    return alter


def under_autocast(model, patch):
    model.half()
    model.forward = torch.autocast(model.device.type, torch.bfloat16)(model.forward)


class Quantised(torch.Tensor):
    pass


# Keyed by what the refusal must say.
REFUSED = {
    "wrapped forward on model.layers.1.mlp.up_proj": after_swapping(wrapped(f"{MLP}.up_proj")),
    "wrapped forward on model.layers.1.self_attn ": wrapped(ATTENTION),
    "wrapped forward on the model": wrapped(""),
    "wrapped forward on model.norm .a method of another": lambda model, patch: setattr(
        model.model.norm, "forward", model.model.layers[0].input_layernorm.forward
    ),
    "layers.0.mlp is a .*MLP whose forward is wrapper": replaced_on_class(MLP),
    "RMSNorm whose forward": replaced_on_class("model.norm"),
    "Attention whose forward": replaced_on_class(ATTENTION),
    "DecoderLayer whose forward": replaced_on_class(LAYER),
    "RotaryEmbedding whose forward": replaced_on_class("model.rotary_emb"),
    "Linear whose forward": replaced_on_class("lm_head"),
    "the model is a .*ForCausalLM whose forward": replaced_on_class(""),
    "embed_tokens is a .*Custom whose forward": subclassed(
        "model.embed_tokens", forward=doubled(nn.Embedding.forward)
    ),
    "o_proj is a .*Custom whose __call__": subclassed(
        f"{ATTENTION}.o_proj", __call__=doubled(nn.Module.__call__)
    ),
    "lm_head is a .* parametrizes weight": at("lm_head", nn.utils.parametrizations.weight_norm),
    "act_fn is a .*GELU": setting(MLP, "act_fn", nn.GELU()),
    "act_fn' was deleted": at(MLP, function_as_activation),
    "post_attention_layernorm is a .*Identity": setting(
        LAYER, "post_attention_layernorm", nn.Identity()
    ),
    "replaced .*rotate_half": replaced_in(source_of, "rotate_half"),
    "replaced .*apply_rotary_pos_emb": replaced_in(source_of, "apply_rotary_pos_emb"),
    "replaced .*create_causal_mask": replaced_in(source_of, "create_causal_mask"),
    "replaced torch.nn.functional.linear": replaced_in(lambda model: nn.functional, "linear"),
    "replaced DynamicLayer.update": replaced_in(lambda model: transformers.DynamicLayer, "update"),
    "replaced model.prepare_inputs_for_generation": wrapped("", "prepare_inputs_for_generation"),
    "attention function registered as 'custom' .capped": attention_registered(capped),
    "attention function registered as 'sdpa'": attention_registered(capped, name="sdpa"),
    "'custom' without a mask function": attention_registered(sdpa_attention_forward, None),
    "mask function registered as 'custom'": attention_registered(
        sdpa_attention_forward, doubled(masking_utils.sdpa_mask)
    ),
    "hook on model.layers.1 ": at(LAYER, lambda m: m.register_forward_hook(lambda m, x, y: -y)),
    "hook on lm_head": at("lm_head", lambda m: m.register_forward_pre_hook(lambda m, x: -x[0])),
    "global hook": global_hook(torch_module._global_forward_hooks),
    "global hook on all": global_hook(torch_module._global_forward_pre_hooks),
    "bias on model.layers.1.mlp.gate_proj": biased(f"{MLP}.gate_proj"),
    "max_norm": setting("model.embed_tokens", "max_norm", 0.1),
    "not causal": setting(ATTENTION, "is_causal", False),
    "sliding-window": setting(ATTENTION, "sliding_window", 2),
    "num_key_value_groups": setting(ATTENTION, "num_key_value_groups", 1),
    "partial rotation": at("model.rotary_emb", lambda m: setattr(m, "inv_freq", m.inv_freq[:8])),
    "reordered without renumbering": layers_reordered,
    "training mode with dropout": in_training(setting(ATTENTION, "attention_dropout", 0.5)),
    "autocast": under_autocast,
    "several dtypes: lm_head.weight": converted("lm_head", torch.float16),
    "weights in torch.float64": converted("", torch.float64),
    "quantised weights: lm_head.weight is a Quantised": at(
        "lm_head", lambda m: setattr(m, "weight", nn.Parameter(m.weight.as_subclass(Quantised)))
    ),
    "offloaded": offloaded,
    "offloaded or on several devices": after_swapping(offloaded),
    "several devices: model.norm.weight is on meta": converted("model.norm", "meta"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name_before_any_work(device, dtype, message, monkeypatch):
    model, inputs, streamer = small_qwen3(device, dtype), prompts([3], device), Recorder()
    qk.generate(model, **inputs, max_new_tokens=1)  # so that a remembered verdict would show
    model = REFUSED[message](model, monkeypatch) or model
    with pytest.raises(NotImplementedError, match=message):
        qk.generate(model, **inputs, max_new_tokens=1, streamer=streamer)
    assert not streamer.events


OTHER_MODELS = {
    "architecture MistralForCausalLM": {"model_type": "mistral"},
    "sliding-window": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "act_fn is a .*GELU": {"model_type": "llama", "hidden_act": "gelu"},
    "bias on model.layers.0.mlp.gate_proj": {"model_type": "llama", "mlp_bias": True},
}


@pytest.mark.parametrize("message", OTHER_MODELS)
def test_other_models_are_refused_by_name(message):
    with pytest.raises(NotImplementedError, match=message):
        qk.generate(small_qwen3("cpu", **OTHER_MODELS[message]), **prompts([3], "cpu"))


def with_hidden_states_once(model, patch):
    model(**prompts([3], model.device), output_hidden_states=True)


def with_an_adapter_merged(linear):
    nn.utils.parametrize.register_parametrization(linear, "weight", nn.Softshrink(0.1))
    nn.utils.parametrize.remove_parametrizations(linear, "weight")


def with_a_hook_removed(module):
    module.register_forward_hook(lambda module, args, out: -out).remove()


# These change the logits, in ways that the step follows.
FOLLOWED = {
    "a bias on down_proj": biased(f"{MLP}.down_proj"),
    "a bias on v_proj alone": biased(f"{ATTENTION}.v_proj"),
    "a bias on o_proj": biased(f"{ATTENTION}.o_proj"),
    "a bias on the head": biased("lm_head"),
    "one layer's scaling": setting(ATTENTION, "scaling", 0.01),
    "one norm's eps": setting(f"{LAYER}.post_attention_layernorm", "variance_epsilon", 30.0),
    "RoPE's frequencies": at("model.rotary_emb", lambda rope: rope.inv_freq.mul_(3)),
    "RoPE's scale": setting("model.rotary_emb", "attention_scaling", 0.3),
    "layers reordered and renumbered": layers_reordered_and_renumbered,
    "a merged parametrization": at(f"{MLP}.up_proj", with_an_adapter_merged),
    "a transposed weight": at(
        f"{ATTENTION}.o_proj", lambda m: setattr(m, "weight", nn.Parameter(m.weight.T))
    ),
}
HARMLESS = {
    "nothing": lambda model, patch: None,
    "our layers": lambda model, patch: swap(model),
    "a copy with our layers": lambda model, patch: copy.deepcopy(swap(model)),
    "gradient checkpointing, then eval": checkpointing,
    "gradient checkpointing in training mode": in_training(checkpointing),
    "training mode without dropout": lambda model, patch: model.train(),
    "idle hooks of transformers": with_hidden_states_once,
    "a hook that was removed": at(MLP, with_a_hook_removed),
    "a backward hook": at(MLP, lambda m: m.register_full_backward_hook(lambda *args: None)),
    "a subclass with the same forward": subclassed("", extra=1),
    "eager attention": lambda model, patch: model.set_attn_implementation("eager"),
    "sdpa under another name": attention_registered(sdpa_attention_forward),
    "torch's SiLU": setting(MLP, "act_fn", nn.SiLU()),
}
# A few roundings of a logit, through two layers. Logits are of the order of 1.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.2}


def assert_gives_transformers_text(model, inputs):
    """Leaves the model in fp32, where transformers adds no rounding of its own. Two texts may part
    at a near tie, so it is made to follow ours."""
    ours = qk.generate(model, **inputs, max_new_tokens=5, **DETAILED)
    tolerance = TOLERANCES[model.dtype]
    theirs = forced_logits(model.float(), ours.sequences, inputs)
    torch.testing.assert_close(torch.stack(ours.logits, 1), theirs, atol=tolerance, rtol=0)
    chosen = theirs.gather(2, ours.sequences[:, -5:, None])
    assert (theirs - chosen).max() <= tolerance
    return ours.sequences, theirs


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FOLLOWED)
def test_the_step_follows(device, dtype, name, monkeypatch):
    model, inputs = small_qwen3(device, dtype), prompts([6, 3], device)
    unaltered = copy.deepcopy(model)
    qk.generate(model, **inputs, max_new_tokens=2)  # so that remembered weights would show
    FOLLOWED[name](model, monkeypatch)
    text, logits = assert_gives_transformers_text(model, inputs)
    assert (forced_logits(unaltered, text, inputs) - logits).abs().max() > 3 * TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_changes_no_value_is_let_through(device, dtype, name, monkeypatch):
    model = small_qwen3(device, dtype)
    model = HARMLESS[name](model, monkeypatch) or model
    assert_gives_transformers_text(model, prompts([6, 3], device))


def test_compiled_modules_are_let_through(device):
    model, inputs = small_qwen3(device), prompts([4], device)
    expected = model.generate(**inputs, max_new_tokens=4)
    layers = model.model.layers
    layers[0].compile()
    layers[1].mlp = torch.compile(layers[1].mlp)
    layers[1] = torch.compile(layers[1])
    model.forward = torch.compile(model.forward)
    assert torch.equal(qk.generate(torch.compile(model), **inputs, max_new_tokens=4), expected)


@pytest.mark.parametrize("model_type", ["qwen2", "llama"])
def test_the_other_architectures_are_read_as_closely(device, model_type, monkeypatch):
    model, inputs = small_qwen3(device, model_type=model_type), prompts([6, 3], device)
    biased(f"{MLP}.down_proj")(model, monkeypatch)
    assert_gives_transformers_text(model, inputs)
    replaced_on_class(MLP)(model, monkeypatch)
    with pytest.raises(NotImplementedError, match="MLP whose forward is wrapper"):
        qk.generate(model, **inputs)


@pytest.mark.parametrize("version", ["4.57.6", "5.0.0", "5.1.0"])
def test_an_old_transformers_is_told_the_version_needed(version, monkeypatch):
    model = small_qwen3("cpu")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=f"transformers 5.2 or newer, and found {version}"):
        qk.generate(model, **prompts([3], "cpu"))
