"""What generate refuses, by name, because its decode step would not do the same as transformers."""

from typing import Any, NoReturn

import torch
from torch import nn

from .modules import SILU_CLASSES, alteration, is_plain, is_transformers

_QWEN3_PARTS = ("Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_MODEL_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep")
CACHE_NAMES = ("cache", "past_key_values")  # transformers takes either


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"generate does not support {what}; use model.generate for this")


def check_architecture(model: Any) -> None:
    name = type(model).__name__
    if hasattr(model, "peft_config"):
        refuse("adapters (PEFT) that are not merged")
    if "Moe" in name:
        refuse(f"mixture-of-experts (MoE) models, such as {name}")
    if (
        getattr(getattr(type(model), "forward", None), "__qualname__", None)
        != "Qwen3ForCausalLM.forward"
    ):
        refuse(f"the architecture {name}, only Qwen3ForCausalLM")


def check_arguments(arguments: dict[str, Any], config: Any, model_inputs: dict[str, Any]) -> None:
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    if mode not in ("greedy_search", "sample"):
        beams = f" (num_beams={config.num_beams})" if "beam" in mode else ""
        refuse(mode.replace("_", " ") + beams)
    for name in ("assistant_model", "custom_generate", "synced_gpus"):
        if arguments.get(name):
            refuse(name)
    for name in ("output_attentions", "output_hidden_states", "token_healing"):
        if getattr(config, name):
            refuse(name)
    if config.cache_implementation not in (None, "dynamic", "static"):
        refuse(f"cache_implementation={config.cache_implementation!r}")
    for name, value in model_inputs.items():
        if value is None or name in _MODEL_INPUTS:
            continue
        if name not in CACHE_NAMES:
            refuse(f"the argument {name}")
        if not is_transformers(value, "DynamicCache") or value.offloading:
            refuse(f"a {type(value).__name__} as {name}, only a DynamicCache without offloading")


def check_model(model: Any) -> None:
    config = model.config
    if getattr(config, "quantization_config", None):
        refuse("quantised weights")
    if "sliding_attention" in config.layer_types:
        refuse("sliding-window attention")
    if config.hidden_act not in ("silu", "swish"):
        refuse(f"hidden_act={config.hidden_act!r}")
    if model.training and (config.attention_dropout or model.is_gradient_checkpointing):
        refuse("training mode with dropout or gradient checkpointing (call model.eval())")
    _check_weights(model)
    for name, module in model.named_modules():
        if module is not model and not _is_known(module):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            refuse(f"adapters, quantised layers or other replaced modules: {name} is a {kind}")
        if altered := alteration(module):
            refuse(f"{altered} on {name or 'the model'}, which the decode step would skip")


def _is_known(module: nn.Module) -> bool:
    return (
        type(module) in (nn.Linear, nn.Embedding, nn.ModuleList)
        or type(module).__name__ in SILU_CLASSES
        or any(is_transformers(module, f"Qwen3{part}") for part in _QWEN3_PARTS)
    )


def _check_weights(model: Any) -> None:
    first = model.model.embed_tokens.weight
    for name, weight in model.named_parameters():
        if not is_plain(weight):
            refuse(f"sharded or quantised weights: {name} is a {type(weight).__name__}")
        if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            refuse(f"quantised or other weights in {weight.dtype}: {name}")
        if weight.dtype != first.dtype:
            refuse(f"weights in several dtypes: {name} is {weight.dtype}, not {first.dtype}")
        if weight.device != first.device or weight.device.type not in ("cpu", "cuda"):
            refuse(
                f"weights that are offloaded or on several devices: {name} is on {weight.device}"
            )
    device = first.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != first.dtype:
        refuse(f"autocast to another dtype than the weights' {first.dtype}")


def count_left_padding(mask: torch.Tensor) -> torch.Tensor:
    attended = mask != 0
    if (attended[:, :-1] & ~attended[:, 1:]).any() or not attended[:, -1].all():
        refuse('an attention_mask with right padding or holes (pad with padding_side="left")')
    return (~attended).sum(1)
