"""Which of generate's arguments are wrong, and which only transformers can honour."""

import functools
import inspect
import math
import numbers
from typing import Any, Optional

import torch
from torch import Tensor

from .modules import is_transformers
from .refusal import refuse

_MODEL_INPUTS = ("inputs_embeds", "attention_mask", "position_ids", "logits_to_keep", "use_cache")
CACHE_NAMES = ("cache", "past_key_values")  # transformers takes either

_signature = functools.lru_cache(1)(inspect.signature)


class Call:
    """generate's arguments: those that its signature names, and the other options."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from transformers import GenerationMixin

        self._model = model
        bound = _signature(GenerationMixin.generate).bind(model, *args, **kwargs)
        self.named = dict(list(bound.arguments.items())[1:])
        self.options: dict[str, Any] = self.named.pop("kwargs", {})
        given = {**self.named, **self.options}
        self._given = {name: value for name, value in given.items() if value is not None}

    def setting(self, name: str) -> Any:
        """As transformers will find it, but None for its default. Asking it takes milliseconds."""
        if name in self.options:
            return self.options[name]
        value = getattr(self.named.get("generation_config"), name, None)
        return getattr(self._model.generation_config, name, None) if value is None else value

    def check_early(self) -> None:
        """For what transformers would act on before it reaches our loop."""
        if hasattr(self.named.get("generation_config"), "_pad_token_tensor"):
            refuse("a call that transformers has prepared, as for custom_generate or an assistant")
        for name in ("custom_generate", "synced_gpus"):
            if self.named.get(name):
                refuse(name)
        if (kind := self.setting("cache_implementation")) not in (None, "dynamic", "static"):
            self._model._prepare_generation_config(None, cache_implementation=kind)
            refuse(f"cache_implementation={kind!r}")
        if self.setting("token_healing"):
            if "tokenizer" not in self._given:
                raise ValueError("token_healing needs the tokenizer argument")
            refuse("token_healing")

    def check(self, config: Any, inputs: dict[str, Any]) -> None:
        """A refusal sends the caller to model.generate, so transformers' own checks come first."""
        mode = config.get_generation_mode(self.named.get("assistant_model"))
        self._model._validate_generation_mode(mode, config, self._given)
        if (chunk := config.prefill_chunk_size) is not None and chunk < 1:
            raise ValueError(f"prefill_chunk_size must be at least 1, got {chunk}")
        if mode.value not in ("greedy_search", "sample"):
            beams = f" (num_beams={config.num_beams})" if "beam" in mode.value else ""
            refuse(mode.value.replace("_", " ") + beams)
        if "assistant_model" in self._given:
            refuse("assistant_model")
        for name in ("output_attentions", "output_hidden_states"):
            if getattr(config, name):
                refuse(name)
        for name, value in inputs.items():
            if value is not None and name not in _MODEL_INPUTS + CACHE_NAMES:
                refuse(f"the argument {name}")
        check_cache(cache_in(self._given))


def check_cache(cache: Any) -> None:
    if cache is not None and (not is_transformers(cache, "DynamicCache") or cache.offloading):
        refuse(f"a {type(cache).__name__}, only a DynamicCache without offloading")


def cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)


def penalty(name: str, value: Optional[float], call: Call) -> float:
    if value is None:
        value = call.setting(name) or 0.0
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
