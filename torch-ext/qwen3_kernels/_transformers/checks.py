"""What generate refuses, by name, because its decode step would not do the same as transformers."""

from typing import Any

import torch

from .modules import is_transformers
from .refusal import refuse

_MODEL_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep")
CACHE_NAMES = ("cache", "past_key_values")  # transformers takes either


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


def count_left_padding(mask: torch.Tensor) -> torch.Tensor:
    attended = mask != 0
    if (attended[:, :-1] & ~attended[:, 1:]).any() or not attended[:, -1].all():
        refuse('an attention_mask with right padding or holes (pad with padding_side="left")')
    return (~attended).sum(1)
