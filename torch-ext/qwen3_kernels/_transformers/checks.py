"""Which of generate's arguments are wrong, and which only transformers can honour."""

import math
import numbers
from typing import Any, Optional

import torch
from torch import Tensor

from .modules import is_transformers
from .refusal import refuse

_MODEL_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep")
_OF_THE_CALL = ("tokenizer", "assistant_tokenizer", "trust_remote_code")
CACHE_NAMES = ("cache", "past_key_values")  # transformers takes either


def check_arguments(
    model: Any, arguments: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """`arguments` are those that generate's signature names. Returns the generation config, and the
    options that are inputs of the model."""
    if hasattr(arguments.get("generation_config"), "_pad_token_tensor"):
        raise NotImplementedError(
            "generate cannot be model.generate's custom_generate, which gets a call that is "
            "already prepared; call generate(model, ...) itself"
        )
    if arguments.get("custom_generate"):
        refuse("custom_generate")
    settings = {name: value for name, value in options.items() if name not in _OF_THE_CALL}
    config, inputs = model._prepare_generation_config(
        arguments.get("generation_config"), **settings
    )
    inputs = {name: value for name, value in inputs.items() if value is not None}
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    given = {name: value for name, value in {**arguments, **options}.items() if value is not None}
    _reject_as_transformers_does(model, config, mode, given, inputs)

    if mode.value not in ("greedy_search", "sample"):
        beams = f" (num_beams={config.num_beams})" if "beam" in mode.value else ""
        refuse(mode.value.replace("_", " ") + beams)
    for name in ("assistant_model", "synced_gpus"):
        if arguments.get(name):
            refuse(name)
    for name in ("output_attentions", "output_hidden_states", "token_healing"):
        if getattr(config, name):
            refuse(name)
    if config.cache_implementation not in (None, "dynamic", "static"):
        refuse(f"cache_implementation={config.cache_implementation!r}")
    for name, value in inputs.items():
        if name in CACHE_NAMES:
            if not is_transformers(value, "DynamicCache") or value.offloading:
                refuse(
                    f"a {type(value).__name__} as {name}, only a DynamicCache without offloading"
                )
        elif name not in _MODEL_INPUTS:
            refuse(f"the argument {name}")
    return config, inputs


def _reject_as_transformers_does(
    model: Any, config: Any, mode: Any, given: dict[str, Any], inputs: dict[str, Any]
) -> None:
    """A refusal sends the caller to model.generate, so what fails there too must fail first."""
    from transformers import Cache

    if unknown := {n: v for n, v in inputs.items() if n not in _MODEL_INPUTS + CACHE_NAMES}:
        model._validate_model_kwargs(unknown)
    model._validate_generation_mode(mode, config, given)
    for name in CACHE_NAMES:
        if name in inputs and not isinstance(inputs[name], Cache):
            raise ValueError(f"{name} must be a Cache, got a {type(inputs[name]).__name__}")
    if config.token_healing and "tokenizer" not in given:
        raise ValueError("token_healing needs the tokenizer argument")


def penalty(name: str, value: Optional[float], config: Any) -> float:
    if value is None:
        value = getattr(config, name, None) or 0.0
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def read_seeds(given: Any, rows: int) -> Tensor:
    """As int64 on the CPU. An unsigned seed keeps its bits."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, (list, tuple, range)) or len(values) != rows:
        found = f"{len(values)}" if isinstance(values, (list, tuple, range)) else repr(given)
        raise ValueError(
            f"seeds must hold one integer for each of the {rows} returned rows, got {found}"
        )
    seeds = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for seed in seeds:
        if type(seed) is not int or not -(2**63) <= seed < 2**64:
            raise ValueError(f"seeds must be 64-bit integers, got {seed!r}")
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63 for seed in seeds], device="cpu")
