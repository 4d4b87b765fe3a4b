"""The keys and values of one call, in pages.

The cache grows a slab at a time, and never moves. A slab holds the same number of pages for each
layer, and a page's number is its distance from the first slab, so that kernels see one pool.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Model
from .pages import Pages
from .reuse import Reused

# Small pages waste less at the end of each row, and large ones are copied faster in a prefill.
_PAGE_SIZES = (8, 16, 32, 64)
# The last slab is partly unused, and each costs an allocation.
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 16 << 20, 128 << 20
_FEW_TOKENS, _FEW_ROWS = 512, 16

Dense = tuple[Tensor, Tensor]  # a layer's keys and values, as [rows, kv_heads, columns, head_dim]


class _Part(NamedTuple):
    """The tokens of a dense cache that lie in one slab."""

    slab: int
    pages: Tensor
    slots: Tensor
    rows: Tensor
    columns: Tensor


def upload(values: object, device: torch.device) -> Tensor:
    """As int64, without waiting for the device."""
    return torch.as_tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


class Cache:
    def __init__(
        self, model: Model, lengths: list[int], rows: int, most_steps: float, reused: Reused
    ) -> None:
        """For distinct prompts of these lengths, from which `rows` texts grow."""
        self._like, body = model.embedding, model.body
        prompts = sum(lengths)
        size = max(s for s in _PAGE_SIZES if s == _PAGE_SIZES[0] or 4 * s * len(lengths) <= prompts)
        self.pages = Pages(size, self._grow)
        self._page_shape = body.kv_heads, size, body.head_dim
        self._page_elements = body.kv_heads * size * body.head_dim
        self._sides = 2 * len(body.layers)
        token_bytes = max(1, self._sides) * self._page_elements // size * self._like.element_size()
        early_bytes = (prompts + rows * _PAGE_SIZES[-1]) * token_bytes
        slab_bytes = min(max(early_bytes // 8, _LEAST_SLAB_BYTES), _MOST_SLAB_BYTES)
        most_tokens = max(_FEW_TOKENS, prompts + rows * (most_steps + size))
        self._slab_pages = max(1, int(min(slab_bytes // token_bytes, most_tokens)) // size)
        # Then its first slab, and what else a step needs, are worth keeping for the next call.
        self.is_small = slab_bytes == _LEAST_SLAB_BYTES and rows <= _FEW_ROWS
        self._reused = reused
        self._slabs: list[Tensor] = []  # each [sides, pages, kv_heads, page_size, head_dim]
        self._places: dict[int, tuple[int, int]] = {}  # a page's slab, and its index there
        self.layers: list[Dense] = []  # of the first slab
        self.reach = 0, 0  # the first page's number, and the end of the last's

    def _grow(self) -> range:
        elements, element_bytes = self._page_elements, self._like.element_size()
        # With a page to spare, since pages must be whole pages apart.
        size = (self._sides * self._slab_pages + 1) * elements
        is_kept = self.is_small and not self._slabs
        try:
            memory = (
                self._reused.empty("slab", self._like, size)
                if is_kept
                else self._like.new_empty(size)
            )
        except RuntimeError as error:  # the CPU's allocator raises no OutOfMemoryError
            raise (error if self._like.is_cuda else torch.OutOfMemoryError(*error.args)) from None
        origin = (self._slabs[0] if self._slabs else memory).data_ptr()
        before, skipped = divmod((origin - memory.data_ptr()) // element_bytes, elements)
        shape = self._sides, self._slab_pages, *self._page_shape
        slab = memory[skipped : skipped + len(memory) - elements].view(shape)
        numbers = range(-before, self._slab_pages - before)
        self._places.update((page, (len(self._slabs), i)) for i, page in enumerate(numbers))
        if not self._slabs:
            sides = slab.unbind()
            self.layers = list(zip(sides[::2], sides[1::2]))
        self._slabs.append(slab)
        self.reach = min(self.reach[0], numbers.start), max(self.reach[1], numbers.stop)
        return numbers

    def clear(self) -> None:
        self._slabs, self.layers = [], []

    def fork(self, source: int, row: int, tokens: int) -> None:
        if copy := self.pages.fork(source, row, tokens):
            original, own = (self._slabs[s][:, i] for s, i in (self._places[page] for page in copy))
            own.copy_(original)

    def table(self, rows: list[int], tokens: int) -> Tensor:
        """A page table for the rows, with room for this many tokens in each."""
        width = -(-tokens // self.pages.size)
        table = array("q", bytes(8 * len(rows) * width))
        for start, row in zip(range(0, len(table), width), rows):
            pages = self.pages.of_row[row]
            table[start : start + len(pages)] = array("q", pages)
        return upload(torch.frombuffer(table, dtype=torch.int64).view(-1, width), self._like.device)

    def load(self, layers: list[Dense], attended: Tensor) -> None:
        """Makes the attended columns of a dense cache each row's first tokens."""
        parts = self._parts(attended, 0)
        for side, dense in enumerate(tensor for layer in layers for tensor in layer):
            for part in parts:
                tokens = dense[part.rows, :, part.columns].to(self._like)
                self._slabs[part.slab][side][part.pages, :, part.slots] = tokens

    def unload(self, attended: Tensor, first_column: int) -> Iterator[Dense]:
        """Gives each layer's columns from `first_column` on, with zeros where none is attended."""
        parts = self._parts(attended, first_column)
        rows, columns = attended[:, first_column:].shape
        shape = 2, rows, self._page_shape[0], columns, self._page_shape[2]
        try:
            self._like.new_empty((self._sides // 2 + 2, *shape))
        except torch.OutOfMemoryError:  # no room for both, so the pages wait on the host
            self.layers = []
            self._slabs = [slab.cpu() for slab in self._slabs]
        for first_side in range(0, self._sides, 2):
            dense = self._like.new_zeros(shape)
            for part in parts:
                slab = self._slabs[part.slab][first_side : first_side + 2].to(dense.device)
                dense[:, part.rows, :, part.columns] = slab[:, part.pages, :, part.slots]
            yield dense[0], dense[1]

    def _parts(self, attended: Tensor, first_column: int) -> list[_Part]:
        rows, columns = attended[:, first_column:].nonzero().unbind(1)
        indices = attended.cumsum(1)[rows, columns + first_column] - 1
        held = [self.pages.of_row[row] for row in range(len(attended))]
        counts = torch.tensor([len(pages) for pages in held], device="cpu")
        places = torch.tensor([self._places[p] for pages in held for p in pages], device="cpu")
        first_pages = counts.cumsum(0) - counts
        slabs, pages = places[first_pages[rows] + indices // self.pages.size].unbind(1)
        tokens = torch.stack([pages, indices % self.pages.size, rows, columns])[:, slabs.argsort()]
        by_slab = upload(tokens, self._like.device).split(slabs.bincount().tolist(), 1)
        return [_Part(slab, *part) for slab, part in enumerate(by_slab) if part.numel()]
