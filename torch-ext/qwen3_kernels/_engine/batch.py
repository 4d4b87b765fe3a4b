"""The rows that are being decoded, and what the device knows of each."""

from torch import Tensor

from .cache import Cache, upload
from .reuse import Reused
from .step import Tokens

# Attention cuts contexts into spans of this length, so a finer capacity would save nothing.
_SPAN = 512
# Pages are taken after a step is recorded, so it must accept any.
_ANY_PAGE = -(2**62), 2**62


class Batch:
    """A row has a slot in each tensor. One that has left keeps its slot, idle, until `refit`."""

    def __init__(
        self,
        cache: Cache,
        lengths: list[int],
        positions: list[int],
        seeds: Tensor,
        most_steps: float,
        reused: Reused,
    ) -> None:
        self._reused = reused
        self._cache, self._lengths, self._most_steps = cache, lengths, most_steps
        self.slots = {row: row for row in range(len(lengths))}  # of the rows that have not left
        zeros = [0] * len(lengths)
        state = [list(self.slots), lengths, positions, zeros, zeros, zeros]
        self._take(upload(state, seeds.device))
        self.seeds.copy_(seeds)
        self._capacity = 0
        self._table = seeds.new_empty(0)

    def _take(self, state: Tensor) -> None:
        self._state = state
        self.rows, self.ends, self.positions, self.tokens, self.steps, self.seeds = state

    def __len__(self) -> int:
        return self._state.shape[1]

    def inputs(self, embeddings: Tensor) -> Tokens:
        own = self.tokens, self.positions, self.ends
        return Tokens(embeddings, *own, None, None, self.ends, self._table, _ANY_PAGE)

    def tensors(self) -> tuple[Tensor, Tensor]:
        return self._state, self._table

    def slots_of(self, rows: list[int]) -> Tensor:
        return upload([self.slots[row] for row in rows], self._state.device)

    def remove(self, rows: list[int]) -> None:
        self.ends.index_fill_(0, self.slots_of(rows), 0)
        for row in rows:
            del self.slots[row]
            self._cache.pages.release(row)

    def refit(self, step: int, least_share: float) -> bool:
        """Gives each row a place for its `step`-th new token. Returns whether the tensors moved,
        as they do for a wider table, or when under `least_share` of the slots are in use."""
        pages, lengths = self._cache.pages, self._lengths
        taken = [
            (slot, index // pages.size, pages.reserve(row, index + 1)[-1])
            for row, slot in self.slots.items()
            if (index := lengths[row] + step - 1) % pages.size == 0
        ]
        longest = max(lengths[row] for row in self.slots)
        if longest + step <= self._capacity and len(self.slots) >= least_share * len(self):
            if taken:
                slots, columns, numbers = upload(taken, self._state.device).unbind(1)
                self._table[slots, columns] = numbers
            return False
        rows = list(self.slots)
        self._take(self._reused.copy("state", self._state[:, self.slots_of(rows)]))
        self.slots = {row: slot for slot, row in enumerate(rows)}
        needed = int(min(1 << (longest + step - 1).bit_length(), longest + self._most_steps))
        self._capacity = needed + -needed % _SPAN
        self._table = self._reused.copy("table", self._cache.table(rows, self._capacity))
        return True
