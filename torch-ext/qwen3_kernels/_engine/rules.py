"""How each next token is chosen, and when a row ends."""

from typing import Callable, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._functional.library import below_autograd, ops
from .._functional.sampling import sample
from .batch import Batch
from .reuse import Reused


class Penalty(NamedTuple):
    repetition: float = 1.0  # on the prompt's tokens too
    presence: float = 0.0
    frequency: float = 0.0


class Ban(NamedTuple):
    tokens: Tensor
    steps: int  # the first ones


# Both take the ids of the whole batch so far. A processor maps its scores, between steps.
Processor = Callable[[Tensor, Tensor], Tensor]
Criterion = Callable[[Tensor], Tensor]


class Rules(NamedTuple):
    ids: Tensor  # that the new tokens follow, on the device that the callables expect
    is_text: Tensor  # which of them are not padding, on the CPU
    seeds: Tensor
    adjustments: list[Union[Penalty, Ban, Processor]]
    filters: dict[str, float]  # sample's keywords
    with_logprobs: bool
    most_tokens: float
    end_tokens: set[int]
    criteria: list[Criterion]
    pad: Optional[int]  # what follows a row's end. Without it, the row goes on until all have ended
    computes_ended_rows: bool
    on_tokens: Optional[Callable[[Tensor], None]]


class Chooser:
    """Turns a batch's logits into its next tokens."""

    def __init__(self, rules: Rules, vocabulary: int, reused: Reused) -> None:
        self._rules, device = rules, rules.seeds.device
        self._adjustments = [
            Ban(
                reused.copy(f"ban {index}", rule.tokens.to(device, torch.int64).flatten()),
                rule.steps,
            )
            if isinstance(rule, Ban)
            else rule
            for index, rule in enumerate(rules.adjustments)
        ]
        self.needs_host = any(callable(rule) for rule in rules.adjustments)
        has_penalty = any(isinstance(rule, Penalty) for rule in rules.adjustments)
        self._seen = _list_tokens(rules, vocabulary, reused) if has_penalty else None

    def inputs(self) -> tuple[object, ...]:
        """All that its launches in a step depend on, besides the batch and the logits."""
        if self.needs_host:
            return (self._seen,)
        kinds = [type(rule) for rule in self._adjustments]
        return (
            self._seen,
            kinds,
            self._adjustments,
            [*self._rules.filters.items()],
            self._rules.with_logprobs,
        )

    def note_inputs(self, batch: Batch) -> None:
        if self._seen:
            ops.count_tokens(*self._seen, batch.rows, batch.tokens)

    def choose(self, batch: Batch, logits: Tensor) -> tuple[Tensor, ...]:
        """Sets the batch's tokens, and returns them with any log-probabilities. It can be recorded,
        and if the rules need the host it follows `adjust_on_host`."""
        if not self.needs_host:
            for rule in self._adjustments:
                self._adjust(rule, logits, batch.rows, batch)
        with_logprobs = self._rules.with_logprobs
        drawn = sample(
            logits,
            seeds=batch.seeds,
            offsets=batch.steps,
            return_logprob=with_logprobs,
            **self._rules.filters,  # type: ignore[arg-type]
        )
        results = drawn if isinstance(drawn, tuple) else (drawn,)
        ops.advance(batch.tokens, batch.positions, batch.ends, batch.steps, results[0])
        return results

    def adjust_on_host(self, batch: Batch, logits: Tensor, ids: Tensor) -> None:
        """Processors see every row. Those that have left have scores of zero."""
        slots = batch.slots_of(list(batch.slots))
        rows, all_rows = batch.rows[slots], torch.arange(len(ids), device=logits.device)
        scores = logits.new_zeros(len(ids), logits.shape[1]).index_copy_(0, rows, logits[slots])
        for rule in self._adjustments:
            if callable(rule):
                scores = rule(ids, scores.to(ids.device))
            else:
                scores = torch.empty_like(logits[0].expand(len(ids), -1)).copy_(scores)
                with below_autograd():
                    self._adjust(rule, scores, all_rows, batch)
        logits[slots] = scores.to(logits)[rows]

    def _adjust(self, rule: object, logits: Tensor, rows: Tensor, batch: Batch) -> None:
        if isinstance(rule, Ban):
            ops.ban(logits, rule.tokens, batch.steps[:1], rule.steps)
        elif isinstance(rule, Penalty) and self._seen:
            ops.penalize(logits, *self._seen, rows, *rule)


def _list_tokens(rules: Rules, vocabulary: int, reused: Reused) -> tuple[Tensor, Tensor]:
    """Each prompt's distinct tokens, with counts of 0 and room for more, and how many they are."""
    ids, device = rules.ids.cpu().long(), rules.seeds.device
    ordered = ids.where(rules.is_text & (ids >= 0), vocabulary).sort(1).values
    is_first = (ordered < vocabulary) & (ordered.diff(prepend=ordered[:, :1] - 1) != 0)
    listed = ordered.where(is_first, vocabulary).sort(1).values[:, :vocabulary]
    # Rounded up, so that calls of about one length have one shape.
    capacity = 1 << int(min(vocabulary, ids.shape[1] + rules.most_tokens)).bit_length()
    sizes = reused.copy("sizes", is_first.sum(1).to(device, torch.int32, non_blocking=True))
    entries = reused.empty("entries", sizes, len(ids), min(capacity, vocabulary), 2).zero_()
    entries[:, : listed.shape[1], 0] = listed.to(device, non_blocking=True)
    return entries, sizes
