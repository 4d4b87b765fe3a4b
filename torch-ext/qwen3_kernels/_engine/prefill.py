"""From a padded batch of prompts to a filled cache."""

import bisect
import itertools
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .blocks import Model
from .cache import Cache, Dense, upload
from .step import Step, Tokens

# Enough for the products to run at their full speed. It bounds the memory for activations.
CHUNK_TOKENS = 8192


class Prompts(NamedTuple):
    """A padded batch. Each row attends to at least one new column."""

    inputs: Tensor  # of the new columns: ids on the CPU, or embeddings
    positions: Tensor  # of the new columns, on the CPU
    attended: Tensor  # of the past columns and the new, on the CPU
    past: Optional[list[Dense]]

    @property
    def past_columns(self) -> int:
        return self.attended.shape[1] - self.inputs.shape[1]


class Prefill:
    """Packs the attended tokens of the distinct prompts."""

    def __init__(self, model: Model, prompts: Prompts) -> None:
        self._model, self._prompts = model, prompts
        inputs, past = prompts.inputs, prompts.past_columns
        is_new, counts = prompts.attended[:, past:], prompts.attended.cumsum(1)
        self.lengths: list[int] = counts[:, -1].tolist()
        self._counts: list[int] = is_new.sum(1).tolist()
        rows, columns = is_new.nonzero(as_tuple=True)
        has_ids = inputs.dim() == 2
        self._embeddings = model.embedding if has_ids else inputs.flatten(0, 1).to(model.embedding)
        ids = inputs[rows, columns] if has_ids else rows * inputs.shape[1] + columns
        positions = prompts.positions[rows, columns]
        self.last_positions = positions[[end - 1 for end in itertools.accumulate(self._counts)]]
        self.highest_position = int(positions.max())
        self._packed = torch.stack([ids, positions, counts[:, past:][rows, columns], rows])
        self._sources = self._find_equal_rows(is_new)
        self.distinct = sorted(set(self._sources))
        if len(self.distinct) < len(inputs):
            is_first = torch.tensor(
                [own == row for row, own in enumerate(self._sources)], device="cpu"
            )
            self._packed[3] = is_first.cumsum(0)[rows] - 1
            self._packed = self._packed[:, is_first[rows]]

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
        """Caches every row's prompt, and returns the last layer's output for its last token."""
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
        return hidden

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
            step = Step(self._model, cache, frequencies, end - start)
            outputs.append(step.run(tokens)[last_rows])
            del step  # before the next is made
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
