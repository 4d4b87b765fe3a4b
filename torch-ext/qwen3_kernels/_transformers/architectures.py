"""The code that the step stands in for: transformers' classes, and the functions that they call."""

import sys
from typing import Any, NamedTuple, Optional

import torch
from torch import nn

from .inspector import Inspector
from .modules import Kind
from .origins import Origin, describe, is_from, origin, unwrap
from .refusal import refuse


class Architecture(NamedTuple):
    source: str  # the name of transformers' module
    has_qk_norm: bool
    model: Kind
    body: Kind
    layer: Kind
    attention: Kind
    mlp: Kind
    norm: Kind
    rope: Kind
    rotation: Kind  # apply_rotary_pos_emb, where kernels has made a module of it
    sparse: Optional[tuple[Kind, Kind, Kind]]  # a block of experts, its router and its experts


def _architecture(prefix: str) -> Architecture:
    folder = prefix.replace("Moe", "_moe").lower()
    source = f"transformers.models.{folder}.modeling_{folder}"

    def kind(part: str, attributes: str, layer: Any = None) -> Kind:
        forward = origin(source, f"{prefix}{part}.forward")
        return Kind((forward,), tuple(attributes.split()), layer)

    sparse = (
        kind("SparseMoeBlock", "gate experts"),
        kind("TopKRouter", "weight top_k norm_topk_prob"),
        kind("Experts", "gate_up_proj down_proj act_fn"),
    )
    return Architecture(
        source,
        has_qk_norm=prefix.startswith("Qwen3"),
        model=kind("ForCausalLM", "model lm_head"),
        body=kind("Model", "embed_tokens layers norm rotary_emb"),
        layer=kind("DecoderLayer", "input_layernorm self_attn post_attention_layernorm mlp"),
        attention=kind(
            "Attention", "q_proj k_proj v_proj o_proj q_norm k_norm scaling sliding_window"
        ),
        mlp=kind("MLP", "gate_proj up_proj down_proj act_fn", layer="Qwen3MLP"),
        norm=kind("RMSNorm", "weight variance_epsilon", layer="RMSNorm"),
        rope=kind("RotaryEmbedding", "inv_freq attention_scaling"),
        rotation=Kind((origin(source, "apply_rotary_pos_emb"),)),
        sparse=sparse if prefix.endswith("Moe") else None,
    )


_ARCHITECTURES = {
    prefix: _architecture(prefix) for prefix in ("Qwen3", "Qwen3Moe", "Qwen2", "Llama")
}

_MASKING, _CACHES = "transformers.masking_utils", "transformers.cache_utils"
# Each computes plain causal attention, given the mask function beside it.
_MASKS_OF_ATTENTION = {
    origin(f"transformers.integrations.{name}_attention", f"{name}_attention_forward"): mask
    for name, mask in [
        ("sdpa", "sdpa_mask"),
        ("flash", "flash_attention_mask"),
        ("flex", "flex_attention_mask"),
    ]
}
# Our loop takes the place of these.
_LOOP_METHODS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)


def architecture_of(model: Any, suffix: str) -> Architecture:
    """Of a model whose class is named, or derives from one named, with this ending."""
    for cls in type(model).__mro__:
        found = cls.__name__.endswith(suffix) and _ARCHITECTURES.get(cls.__name__[: -len(suffix)])
        if found and cls.__module__ == found.source:
            return found
    name = type(model).__name__
    if hasattr(model, "peft_config"):
        refuse("adapters (PEFT) other than LoRA")
    known = ", ".join(prefix + suffix for prefix in _ARCHITECTURES)
    refuse(f"the architecture {name}, only transformers' {known}")


def check_functions(architecture: Architecture, inspector: Inspector) -> None:
    """The functions that the modules' forwards look up by name, when they run."""
    source, functional = sys.modules[architecture.source], nn.functional
    if isinstance(source.apply_rotary_pos_emb, nn.Module):
        inspector.open(source.apply_rotary_pos_emb, architecture.rotation)
    else:
        _check_function(source, "apply_rotary_pos_emb", architecture.source)
    _check_function(source, "rotate_half", architecture.source)
    _check_function(source, "repeat_kv", architecture.source)
    _check_function(source, "create_causal_mask", _MASKING)
    _check_function(sys.modules[_MASKING], "causal_mask_function", _MASKING)
    caches = sys.modules[_CACHES]
    for cls, author in [(caches.DynamicCache, "Cache"), (caches.DynamicLayer, "DynamicLayer")]:
        _check(unwrap(cls.update), origin(_CACHES, f"{author}.update"), f"{cls.__name__}.update")
    for name in ("embedding", "silu", "softmax"):
        _check_function(functional, name, functional.__name__)
    for name in ("linear", "scaled_dot_product_attention"):
        if (function := getattr(functional, name)) is not getattr(torch._C._nn, name):
            refuse(f"a replaced {functional.__name__}.{name} ({describe(function)})")


def check_attention_function(architecture: Architecture, name: str, mask_name: str) -> None:
    """Both names are an `_attn_implementation`: a layer's, and that of the model around it."""
    source = sys.modules[architecture.source]
    function = unwrap(source.ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward))
    eager = origin(architecture.source, "eager_attention_forward")
    masks = {**_MASKS_OF_ATTENTION, eager: "eager_mask"}
    wanted = next((mask for where, mask in masks.items() if is_from(function, where)), None)
    if wanted is None:
        refuse(f"the attention function registered as {name!r} ({describe(function)})")
    interface = sys.modules[_MASKING].ALL_MASK_ATTENTION_FUNCTIONS
    if mask_name not in interface._global_mapping:
        refuse(f"the attention function {mask_name!r} without a mask function of that name")
    if not is_from(mask := unwrap(interface[mask_name]), origin(_MASKING, wanted)):
        refuse(f"the mask function registered as {mask_name!r} ({describe(mask)})")


def check_loop_methods(model: Any) -> None:
    for name in _LOOP_METHODS:
        where = origin("transformers.generation.utils", f"GenerationMixin.{name}")
        _check(unwrap(getattr(model, name), model), where, f"model.{name}")


def _check_function(namespace: Any, name: str, home: str) -> None:
    _check(unwrap(getattr(namespace, name)), origin(home, name), f"{namespace.__name__}.{name}")


def _check(function: Any, where: Origin, name: str) -> None:
    if not is_from(function, where):
        refuse(f"a replaced {name} ({describe(function)})")
