"""A padded batch as sequences of tokens, end to end, for one forward pass."""

from functools import cached_property
from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import upload
from .step import Tokens

_SMALL_PAGE, _LARGE_PAGE = 16, 64
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention


class Packing:
    """Each sequence has a run of pages in a pool, for its past tokens and then its new ones."""

    def __init__(
        self, attended: Tensor, positions: Tensor, starts: Optional[Tensor], device: torch.device
    ) -> None:
        """`attended` covers the past columns and the new, and `positions` the new. `starts` marks
        the columns that start another sequence within a row. All are on the CPU."""
        self._shape, self._device = positions.shape, device
        past_columns = attended.shape[1] - positions.shape[1]
        rows, columns = attended.nonzero(as_tuple=True)
        self._is_new = is_new = columns >= past_columns
        is_first = rows.diff(prepend=rows[:1] - 1) != 0
        if starts is not None:
            is_first |= starts[rows, columns]
        sequences = is_first.cumsum(0) - 1
        self._firsts, self._lengths = is_first.nonzero()[:, 0], sequences.bincount()
        indices = torch.arange(len(rows), device="cpu") - self._firsts[sequences]

        size = _LARGE_PAGE if len(rows) >= 4 * _LARGE_PAGE * len(self._firsts) else _SMALL_PAGE
        pages = -(-self._lengths // size)
        first_pages = pages.cumsum(0) - pages
        self.page_size, self.pages = size, int(pages.sum())
        places = first_pages[sequences] * size + indices
        flat = rows[is_new] * positions.shape[1] + columns[is_new] - past_columns
        new = [
            flat,
            positions.flatten()[flat],
            indices[is_new] + 1,
            sequences[is_new],
            places[is_new],
        ]
        self.highest_position = int(new[1].max())
        *self._new, self.new_places = upload(torch.stack(new), device)
        past = upload(torch.stack([rows, columns, places])[:, ~is_new], device)
        self._past, self.past_places = past[:2], past[2]
        self._counts = sequences[is_new].bincount(minlength=len(pages))
        self._table = first_pages[:, None] + torch.arange(int(pages.max()), device="cpu")

    def __len__(self) -> int:
        return len(self.new_places)

    def tokens(self, embeddings: Tensor) -> Tokens:
        """`embeddings` has a row for each new column of each row."""
        query_starts = F.pad(self._counts.cumsum(0), (1, 0))
        batch = (upload(t, self._device) for t in (query_starts, self._lengths, self._table))
        return Tokens(embeddings, *self._new, *batch, (0, self.pages))  # type: ignore[call-arg]

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if len(flat) == len(self) else flat.index_select(0, self._new[0])

    def pad(self, packed: Tensor) -> Tensor:
        """With zeros."""
        if len(packed) < self._shape.numel():
            flat = packed.new_zeros(self._shape.numel(), *packed.shape[1:])
            packed = flat.index_copy(0, self._new[0], packed)
        return packed.unflatten(0, self._shape)

    def pack_past(self, dense: Tensor) -> Tensor:
        return dense[self._past[0], :, self._past[1]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """By torch. The keys and values of all past tokens come before those of the new ones."""

        def attend(*batches: Tensor, flash: bool = False) -> Tensor:
            q, k, v = (batch.transpose(1, 2) for batch in batches)
            if flash:
                out = _flash_attention(q, k, v, is_causal=True, scale=scale)[0]
            else:
                out = F.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=True
                )
            return out.transpose(1, 2).flatten(0, 1)

        if len(q) == len(k) == len(self._lengths) * int(self._lengths.max()):
            return attend(*(t.unflatten(0, (len(self._lengths), -1)) for t in (q, k, v)))
        q = F.pad(q, (0, 0, 0, 0, len(k) - len(q), 0))
        batches, back = self._batches
        # torch might choose cuDNN, which compiles for each new shape, and these are many.
        flash = q.is_cuda and q.itemsize == 2 and q.shape[2] in range(8, 129, 8)
        outs = [
            attend(
                *(t.index_select(0, batch.flatten()).unflatten(0, batch.shape) for t in (q, k, v)),
                flash=flash,
            )
            for batch in batches
        ]
        return torch.cat(outs).index_select(0, back)

    @cached_property
    def _batches(self) -> tuple[list[Tensor], Tensor]:
        """Sequences within twice each other's length, padded with their last tokens, as indices of
        `attend`'s keys; and where the new tokens lie in all those batches."""
        sources = self._is_new.argsort(stable=True).argsort()
        classes, starts = self._lengths.double().log2().ceil(), torch.empty_like(self._lengths)
        batches, done = [], 0
        for members in (classes == value for value in classes.unique()):
            lasts = self._lengths[members, None] - 1
            columns = torch.arange(int(lasts.max()) + 1, device="cpu")
            batch = sources[self._firsts[members, None] + columns.minimum(lasts)]
            starts[members] = done + torch.arange(len(batch), device="cpu") * len(columns)
            batches.append(upload(batch, self._device))
            done += batch.numel()
        shifts = (starts - self._firsts).repeat_interleave(self._lengths)
        back = shifts + torch.arange(len(shifts), device="cpu")
        return batches, upload(back[self._is_new], self._device)
