"""Drawing one token from each row of logits or probabilities."""

import numbers
from typing import Any, Optional, Union

import torch
from torch import Tensor

from .native import operation

PerRow = Union[float, Tensor]


def _outputs(
    scores: Tensor, from_probs: bool, with_logprobs: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    batch = scores.shape[:-1]
    return (
        scores.new_empty(batch, dtype=torch.int64),
        scores.new_empty(batch if with_logprobs else (0,), dtype=torch.float32),
    )


_sample = operation("sample", _outputs)


def sample(
    logits: Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    generator: Optional[torch.Generator] = None,
    seeds: Optional[Tensor] = None,
    offsets: PerRow = 0,
    return_logprob: bool = False,
) -> Union[Tensor, tuple[Tensor, Tensor]]:
    """Returns an int64 token id for each row of `logits`, or -1 if it has nothing to draw from.

    Filters apply in transformers' order: temperature, top-k, top-p, min-p. Each is a number or has
    a value for each row. With `seeds`, a draw depends only on its row, parameters, seed and offset.
    `return_logprob` adds each token's fp32 log-probability in the distribution it was drawn from.
    """
    ids, logprobs = _draw(
        logits,
        False,
        bool(return_logprob),
        generator,
        seeds,
        offsets,
        temperature,
        top_k,
        top_p,
        min_p,
    )
    return (ids, logprobs) if return_logprob else ids


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: PerRow,
    *,
    generator: Optional[torch.Generator] = None,
    seeds: Optional[Tensor] = None,
    offsets: PerRow = 0,
) -> Tensor:
    """As `sample`, among the `top_k` most probable tokens of each row. Rows need not sum to 1."""
    return _draw(probs, True, False, generator, seeds, offsets, 1.0, top_k, 1.0, 0.0)[0]


def _draw(
    scores: Tensor,
    from_probs: bool,
    with_logprobs: bool,
    generator: Optional[torch.Generator],
    seeds: Optional[Tensor],
    offsets: PerRow,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
) -> tuple[Tensor, Tensor]:
    parameters = (
        *_whole("offsets", offsets),
        *_real("temperature", temperature),
        *_whole("top_k", top_k),
        *_real("top_p", top_p),
        *_real("min_p", min_p),
    )
    if seeds is None:
        seeds = draw_seeds(scores.shape[:-1], scores.device, generator)
    elif generator is not None:
        raise RuntimeError("generator must be None when seeds are given, got both")
    elif not isinstance(seeds, Tensor):
        raise RuntimeError(f"seeds must be a tensor with one integer for each row, got {seeds!r}")
    if not with_logprobs:
        scores = scores.detach()  # ids have no derivative to get wrong
    return _sample(scores, from_probs, with_logprobs, seeds, *parameters)


def draw_seeds(
    shape: tuple[int, ...], device: torch.device, generator: Optional[torch.Generator] = None
) -> Tensor:
    bounds = -(2**63), 2**63 - 1
    if generator is None:
        return torch.randint(*bounds, shape, device=device)
    return torch.randint(*bounds, shape, device=generator.device, generator=generator)


def _real(name: str, value: PerRow) -> tuple[Optional[Tensor], float]:
    """The tensor and the number that the operation takes; the number is unused beside a tensor."""
    if isinstance(value, Tensor):
        return value, 0.0
    if isinstance(value, (float, int, numbers.Real)):
        return None, float(value)
    raise RuntimeError(f"{name} must be a number or a tensor, got {value!r}")


def _whole(name: str, value: PerRow) -> tuple[Optional[Tensor], int]:
    if isinstance(value, Tensor):
        return value, 0
    if isinstance(value, (int, numbers.Real)) and value % 1 == 0 and -(2**63) <= value < 2**63:
        return None, int(value)
    raise RuntimeError(f"{name} must be a 64-bit whole number or a tensor, got {value!r}")
