"""The engine's rules, from transformers' logits processors and stopping criteria."""

import math
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._engine.prefill import Prompts
from .._engine.rules import Ban, Criterion, Penalty, Rules
from .._engine.weights import Weights
from .._functional.sampling import draw_seeds
from .checks import read_seeds
from .modules import is_transformers

# In the order in which `sample` applies them, each with its attribute, which is also the keyword.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_BEFORE_PENALTIES = (
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
)


class Extras(NamedTuple):
    """What transformers does not hand on to a custom loop."""

    seeds: Any
    with_logprobs: bool
    presence_penalty: float
    frequency_penalty: float
    callers_processors: list[Any]
    streamer: Any


class Scores:
    """Each step's, before and after the processors, if they are to be returned."""

    def __init__(self, config: Any) -> None:
        detailed = config.return_dict_in_generate
        self.raw: Optional[tuple[Tensor, ...]] = () if detailed and config.output_logits else None
        self.processed: Optional[tuple[Tensor, ...]] = (
            () if detailed and config.output_scores else None
        )

    def keep_raw(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.raw = (*(self.raw or ()), scores.clone())
        return scores

    def keep_processed(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.processed = (*(self.processed or ()), scores)
        return scores


def read_rules(
    weights: Weights,
    ids: Tensor,
    prompts: Prompts,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    extras: Extras,
    scores: Scores,
) -> Rules:
    adjustments = _read_processors(processors, ids.shape[1], extras)
    if not config.do_sample:
        filters: dict[str, float] = {"temperature": 0}
    else:
        filters = _take_warpers(adjustments) if scores.processed is None else {}
    if scores.raw is not None:
        adjustments.insert(0, scores.keep_raw)
    if scores.processed is not None:
        adjustments.append(scores.keep_processed)
    most_tokens, end_tokens, others = _read_criteria(criteria, ids.shape[1], scores)
    pad = config._pad_token_tensor
    pads = pad is not None and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    is_text = prompts.attended[:, -ids.shape[1] :]
    return Rules(
        ids=ids,
        is_text=is_text if is_text.shape == ids.shape else is_text.new_ones(ids.shape),
        seeds=_seeds(extras.seeds, len(ids), config.do_sample, weights.embedding.device),
        adjustments=adjustments,
        filters=filters,
        with_logprobs=extras.with_logprobs,
        most_tokens=most_tokens,
        end_tokens=end_tokens,
        criteria=others,
        pad=int(pad) if pads else None,
        computes_ended_rows=scores.raw is not None or scores.processed is not None,
        on_tokens=None if extras.streamer is None else extras.streamer.put,
    )


def _seeds(given: Any, rows: int, do_sample: bool, device: torch.device) -> Tensor:
    if given is not None:
        return read_seeds(given, rows).to(device, non_blocking=True)
    if do_sample:
        return draw_seeds((rows,), device)
    return torch.zeros(rows, dtype=torch.int64, device=device)


def _read_processors(processors: list[Any], width: int, extras: Extras) -> list[Any]:
    """Those that transformers made from the settings run in the step, where it has the same."""
    adjustments: list[Any] = []
    penalty, place = Penalty(1.0, extras.presence_penalty, extras.frequency_penalty), 0
    for processor in processors:
        is_callers = any(processor is other for other in extras.callers_processors)
        name = None if is_callers else type(processor).__name__
        if name == "RepetitionPenaltyLogitsProcessor":
            penalty, place = penalty._replace(repetition=processor.penalty), len(adjustments)
        elif name == "MinLengthLogitsProcessor":
            adjustments.append(Ban(processor.eos_token_id, processor.min_length - width))
        elif name == "MinNewTokensLengthLogitsProcessor":
            if not (adjustments and isinstance(adjustments[-1], Ban)):  # min_length says the same
                adjustments.append(Ban(processor.eos_token_id, processor.min_new_tokens))
        else:
            adjustments.append(processor)
            place = len(adjustments) if name in _BEFORE_PENALTIES else place
    if penalty != Penalty():
        adjustments.insert(place, penalty)
    return adjustments


def _take_warpers(processors: list[Any]) -> dict[str, float]:
    """Removes the last processors, as far as `sample` does the same, and returns its keywords."""
    filters = {}
    for name, keyword in reversed(_WARPERS.items()):
        if (
            processors
            and is_transformers(last := processors[-1], name)
            and getattr(last, "min_tokens_to_keep", 1) == 1
            and getattr(last, "filter_value", -math.inf) == -math.inf
        ):
            filters[keyword] = getattr(processors.pop(), keyword)
    return filters


def _read_criteria(
    criteria: list[Any], width: int, scores: Scores
) -> tuple[float, set[int], list[Criterion]]:
    """The most new tokens, the tokens that end a row, and the other criteria."""

    def given_scores(criterion: Any) -> Criterion:
        return lambda ids: criterion(ids, scores.processed)

    most_tokens, end_tokens, others = math.inf, set(), []
    for criterion in criteria:
        if is_transformers(criterion, "MaxLengthCriteria"):
            most_tokens = min(most_tokens, max(1, criterion.max_length - width))
        elif is_transformers(criterion, "EosTokenCriteria"):
            end_tokens.update(criterion.eos_token_id.flatten().tolist())
        else:
            others.append(given_scores(criterion))
    return most_tokens, end_tokens, others
