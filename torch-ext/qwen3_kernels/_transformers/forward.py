"""The forward pass of a model's body on our engine, with transformers' arguments and results."""

import dataclasses
from collections import deque
from typing import Any, Optional

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._engine.forward import Forward
from .._engine.packing import Packing
from .architectures import architecture_of
from .checks import CACHE_NAMES, cache_in, check_cache
from .prompts import read_past
from .reading import read_body
from .refusal import refuse

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_HONOURED = (
    *_POSITIONAL,
    *CACHE_NAMES,
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
)
# These are for the loss, or repeat what the positions say.
_IGNORED = ("num_items_in_batch", "shift_labels", "cache_position", "seq_idx")
_OF_PACKED_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Raises a Refusal before it changes anything."""
    from transformers import DynamicCache
    from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

    given = {n: v for n, v in (*zip(_POSITIONAL, args), *kwargs.items()) if v is not None}
    _check_arguments(given)

    def setting(name: str) -> Any:
        return given.get(name, getattr(module.config, name, None))

    if setting("output_attentions"):
        refuse("output_attentions")
    body, cache = read_body(module), cache_in(given)
    check_cache(cache)
    checkpoints = any(layer.checkpoint for layer in body.layers)
    if checkpoints and cache is not None:
        refuse("a cache together with gradient checkpointing")
    gives_cache = bool(setting("use_cache")) and not checkpoints
    embeddings = given.get("inputs_embeds")
    if embeddings is None:
        embeddings = module.embed_tokens(given["input_ids"])
    embeddings = embeddings.to(body.norm.weight.device)
    past_columns = 0 if cache is None else cache.get_seq_length()
    packing = _pack(given, embeddings, past_columns, gives_cache)
    past = read_past(body, cache, len(embeddings), past_columns) if past_columns else None
    if gives_cache and cache is None:
        cache = DynamicCache(config=module.config)

    run = Forward(body, embeddings, packing, past, None if cache is None else cache.update)
    keeps_all = setting("output_hidden_states")
    kept = deque(run.states(embeddings), maxlen=None if keeps_all else 1)
    states = tuple(packing.pad(state).to(body.norm.weight.dtype) for state in kept)
    is_sparse = architecture_of(module, "Model").sparse is not None
    kind = MoeModelOutputWithPast if is_sparse else BaseModelOutputWithPast
    names = [field.name for field in dataclasses.fields(kind)]
    results = {name: cache for name in CACHE_NAMES if name in names and gives_cache}
    if is_sparse and setting("output_router_logits"):
        results["router_logits"] = tuple(packing.pad(t).flatten(0, 1) for t in run.router_logits)
    output = kind(
        last_hidden_state=states[-1], hidden_states=states if keeps_all else None, **results
    )
    return output.to_tuple() if setting("return_dict") is False else output


def _check_arguments(given: dict[str, Any]) -> None:
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ValueError("the model needs exactly one of input_ids and inputs_embeds")
    ignored = _IGNORED + (_OF_PACKED_ROWS if "position_ids" in given else ())
    for name, value in given.items():
        is_idle = name.startswith("output_") and value is False
        if name not in _HONOURED and name not in ignored and not is_idle:
            refuse(f"the argument {name}")
    if not isinstance(given.get("output_hidden_states", False), bool):
        refuse("output_hidden_states of chosen layers")
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        refuse("forward-mode derivatives and torch.func")
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        refuse("exporting and tracing")


def _pack(
    given: dict[str, Any], embeddings: Tensor, past_columns: int, gives_cache: bool
) -> Packing:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if embeddings.dim() != 3:
        refuse("inputs that are not a batch of rows")
    rows, columns = embeddings.shape[:2]
    shape = rows, past_columns + columns
    if mask is not None and getattr(mask, "shape", None) != shape:
        refuse("an attention_mask that is not [rows, cached and new tokens]")
    if positions is not None and positions.shape not in ((1, columns), (rows, columns)):
        refuse("position_ids that are not [rows, new tokens]")
    attended = (
        torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    )
    if not attended[:, past_columns:].any():
        refuse("a batch without a token")
    starts: Optional[Tensor] = None
    if positions is None:
        positions = attended.cumsum(1)[:, past_columns:] - 1
    else:
        positions = positions.cpu().long().expand(rows, columns)
        if mask is None and cache_in(given) is None:
            # transformers ends a sequence at any jump, but only when it builds no cache.
            steps = positions.diff(prepend=positions[:, :1])
            starts = steps <= 0 if gives_cache else steps != 1
    return Packing(attended, positions, starts, embeddings.device)
