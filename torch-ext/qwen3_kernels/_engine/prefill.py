"""From a padded batch of prompts to a filled cache and the first logits."""

import bisect
import itertools
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .cache import Cache, Dense, upload
from .step import Step, Tokens, write_logits
from .weights import Weights

# Enough for the products to run at their full speed. It bounds the memory for activations.
CHUNK_TOKENS = 8192


class Prompts(NamedTuple):
    """A padded batch. Each row attends to at least one new column."""

    inputs: Tensor  # of the new columns: ids on the CPU, or embeddings on the weights' device
    positions: Tensor  # of the new columns, on the CPU
    attended: Tensor  # of the past columns and the new, on the CPU
    past: Optional[list[Dense]]

    @property
    def past_columns(self) -> int:
        return self.attended.shape[1] - self.inputs.shape[1]


class Prefill:
    """Packs the attended tokens of the distinct prompts."""

    def __init__(self, weights: Weights, prompts: Prompts) -> None:
        self._weights, self._prompts = weights, prompts
        is_new = prompts.attended[:, prompts.past_columns :]
        self.lengths: list[int] = prompts.attended.sum(1).tolist()
        self._counts: list[int] = is_new.sum(1).tolist()
        columns = torch.arange(is_new.numel(), device="cpu").view(is_new.shape)
        has_ids = prompts.inputs.dim() == 2
        self._embeddings = weights.embedding if has_ids else prompts.inputs.flatten(0, 1)
        ids = prompts.inputs if has_ids else columns
        self._sources = self._find_equal_rows(is_new)
        self.distinct = sorted(set(self._sources))
        counts = prompts.attended.cumsum(1)[:, prompts.past_columns :]
        sequences = torch.zeros(len(ids), 1, dtype=torch.int64, device="cpu")
        sequences[self.distinct, 0] = torch.arange(len(self.distinct), device="cpu")
        is_first = torch.tensor([row == own for own, row in enumerate(self._sources)], device="cpu")
        fields = ids, prompts.positions, counts, sequences.expand_as(ids)
        self._packed = torch.stack(fields)[:, is_new & is_first[:, None]]
        last_columns = columns.where(is_new, 0).amax(1)
        self.last_positions = prompts.positions.flatten()[last_columns]
        self.highest_position = int(self._packed[1].max())

    def _find_equal_rows(self, is_new: Tensor) -> list[int]:
        """For each row, the first with the same prompt. Rows with a past all count as distinct."""
        inputs, positions, _, past = self._prompts
        if past or len(inputs) == 1:
            return list(range(len(inputs)))
        if inputs.dim() > 2:  # embeddings are compared with the row before
            differs = (inputs[1:] != inputs[:-1]).flatten(1).any(1).cpu()
            groups = torch.nn.functional.pad(differs.cumsum(0), (1, 0))
            inputs = groups[:, None] * is_new.shape[1] + torch.arange(is_new.shape[1], device="cpu")
        ids, places = inputs[is_new].tolist(), positions[is_new].tolist()
        bounds = [0, *itertools.accumulate(self._counts)]
        firsts: dict[tuple[int, ...], int] = {}
        return [
            firsts.setdefault((*ids[start:end], *places[start:end]), row)
            for row, (start, end) in enumerate(zip(bounds, bounds[1:]))
        ]

    def run(self, cache: Cache, frequencies: Tensor, chunk_tokens: int) -> Tensor:
        """Gives every row its prompt in the cache, and returns the logits that follow."""
        for row in self.distinct:
            cache.pages.reserve(row, self.lengths[row])
        if self._prompts.past:
            cache.load(self._prompts.past, self._prompts.attended[:, : self._prompts.past_columns])
        hidden = self._last_outputs(cache, frequencies, chunk_tokens)
        if len(self.distinct) < len(self._sources):
            for row, source in enumerate(self._sources):
                if row != source:
                    cache.fork(source, row, self.lengths[row])
            ranks = {row: rank for rank, row in enumerate(self.distinct)}
            hidden = hidden[upload([ranks[source] for source in self._sources], hidden.device)]
        logits = hidden.new_empty(len(hidden), len(self._weights.head.weight), dtype=torch.float32)
        write_logits(logits, self._weights, hidden)
        return logits

    def _last_outputs(self, cache: Cache, frequencies: Tensor, chunk_tokens: int) -> Tensor:
        """The last layer's output for the last token of each distinct prompt."""
        device, lengths = frequencies.device, [self.lengths[row] for row in self.distinct]
        table, packed = cache.table(self.distinct, max(lengths)), upload(self._packed, device)
        bounds = [0, *itertools.accumulate(self._counts[row] for row in self.distinct)]
        outputs = []
        for start in range(0, bounds[-1], chunk_tokens):
            end = min(start + chunk_tokens, bounds[-1])
            first, last = bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, end)
            starts = [0, *(min(bound, end) - start for bound in bounds[first + 1 : last + 1])]
            ends = lengths[first:last]
            ends[-1] -= bounds[last] - end
            lasts = [bound - start - 1 for bound in bounds[first + 1 : last + 1] if bound <= end]
            query_starts, context_ends, last_rows = upload(starts + ends + lasts, device).split(
                [len(starts), len(ends), len(lasts)]
            )
            ids, positions, counts, sequences = packed[:, start:end]
            tokens = Tokens(
                self._embeddings,
                ids,
                positions,
                counts,
                sequences - first if first else sequences,
                query_starts,
                context_ends,
                table[first:last],
                cache.reach,
            )
            step = Step(self._weights, cache, frequencies, end - start)
            outputs.append(step.run(tokens)[last_rows])
            del step  # before the next is made
        return torch.cat(outputs)
