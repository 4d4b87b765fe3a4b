"""The engine's prompts, from the model inputs that transformers has prepared."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._engine.cache import Dense
from .._engine.prefill import Prompts
from .._engine.weights import Body, Weights


def read_prompts(
    weights: Weights, ids: Tensor, inputs: dict[str, Any], cache: Any, config: Any
) -> Prompts:
    embeddings, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
    _check_form(weights, ids, embeddings)
    given = ids.cpu().long() if embeddings is None else embeddings
    rows, width = given.shape[:2]
    past_columns = 0 if cache is None else int(cache.get_seq_length())
    # transformers drops a mask of ones, and notes its length.
    columns = getattr(config, "_mask_length", width) if mask is None else mask.shape[-1]
    if columns == width:  # the input repeats what the cache holds
        given = given[:, past_columns:]
    new_columns = given.shape[1]
    if rows == 0 or new_columns == 0:
        raise ValueError(
            f"the input must have a row, and a token that is not in the cache, got {rows} rows of "
            f"{width} tokens with {past_columns} cached"
        )
    attended = (
        torch.ones(rows, columns, dtype=torch.bool, device="cpu")
        if mask is None
        else mask.cpu() != 0
    )
    if attended.shape != (rows, past_columns + new_columns):
        raise ValueError(
            f"attention_mask must cover {rows} rows of {past_columns} cached and {new_columns} new "
            f"tokens, got shape {list(attended.shape)}"
        )
    is_new = attended[:, past_columns:]
    if not (has_token := is_new.any(1)).all():
        raise ValueError(f"attention_mask leaves row {int(has_token.int().argmin())} no new token")
    if embeddings is None:
        _check_ids(given[is_new], len(weights.embedding))
    positions = inputs["position_ids"].cpu().long()[:, -new_columns:]
    if positions.shape not in ((1, new_columns), (rows, new_columns)):
        raise ValueError(
            f"position_ids must cover {rows} rows of {new_columns} new tokens, got shape "
            f"{list(inputs['position_ids'].shape)}"
        )
    past = read_past(weights.body, cache, rows, past_columns) if past_columns else None
    return Prompts(given, positions.expand(rows, -1), attended, past)


def _check_form(weights: Weights, ids: Tensor, embeddings: Optional[Tensor]) -> None:
    if ids.dim() != 2 or ids.is_floating_point():
        raise ValueError(
            f"input_ids must be integers of shape [rows, tokens], got {ids.dtype} {list(ids.shape)}"
        )
    hidden = weights.embedding.shape[1]
    if embeddings is not None and embeddings.shape[2:] != (hidden,):
        raise ValueError(
            f"inputs_embeds must have shape [rows, tokens, {hidden}], got {list(embeddings.shape)}"
        )


def _check_ids(ids: Tensor, vocabulary: int) -> None:
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < vocabulary:
            raise IndexError(f"input_ids must be from 0 to {vocabulary - 1}, got {extreme}")


def read_past(body: Body, cache: Any, rows: int, columns: int) -> list[Dense]:
    shape = rows, body.kv_heads, columns, body.head_dim
    past = [(layer.keys, layer.values) for layer in cache.layers[: len(body.layers)]]
    shapes = {None if side is None else tuple(side.shape) for layer in past for side in layer}
    if len(past) < len(body.layers) or shapes != {shape}:
        raise ValueError(
            f"the cache must have {len(body.layers)} layers of shape {shape}, got {len(past)} "
            f"of {' and '.join(map(str, shapes))}"
        )
    return [
        (keys.to(body.norm.weight.device), values.to(body.norm.weight.device))
        for keys, values in past
    ]
