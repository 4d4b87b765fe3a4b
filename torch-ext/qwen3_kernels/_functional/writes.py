"""Makes a compiled operation write where the eager one does.

Inductor misplaces a custom operation's writes into views, and into inputs that start inside their
storage. So the operation writes into new tensors, and torch's own operations take it from there.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .library import argument_names, written_by


def stage_writes(op: Any) -> None:
    """`op` writes all of `out`. Any other written argument is a cache, in which row `t` goes to
    `[pages[t], :, slots[t]]`, or to page `t` if there are no `pages`."""
    names = argument_names(op)
    caches = [names[i] for i in written_by(op) if names[i] != "out"]

    def functionalize(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(names, args))
        with mode:
            # The compiler drops the copy below if `out` was new too.
            staged = {**given, "out": given["out"].new_empty(given["out"].shape)}
            if caches:
                pages, slots, inside = _places(given, caches)
                for name in caches:  # a page of one slot for each row
                    _, heads, _, head_dim = given[name].shape
                    staged[name] = given[name].new_empty(len(slots), heads, 1, head_dim)
                staged.update(slots=(~inside).to(given["slots"].dtype), pages=None)
        mode.__torch_dispatch__(func, types, tuple(staged[name] for name in names), kwargs)
        with mode:
            given["out"].copy_(staged["out"])
            for name in caches:
                _store(given[name], staged[name], pages, slots, inside)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize)


def _places(given: dict[str, Any], caches: list[str]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's page and slot, clamped to the caches, and whether they were inside."""
    shape, slots, pages = given[caches[0]].shape, given["slots"].long(), given.get("pages")
    for name in caches:
        if len(shape) != 4 or given[name].shape != shape:
            raise RuntimeError(f"{name} must have the caches' 4 sizes, got {given[name].shape}")
    if pages is None:
        pages = torch.arange(shape[0], device=slots.device)
    if pages.shape != slots.shape or pages.is_floating_point():
        raise RuntimeError(f"slots must have one page each, got {slots.shape} for {pages.shape}")
    pages = pages.long()
    page, slot = pages.clamp(0, shape[0] - 1), slots.clamp(0, shape[2] - 1)
    return page, slot, (page == pages) & (slot == slots)


def _store(cache: Tensor, rows: Tensor, pages: Tensor, slots: Tensor, inside: Tensor) -> None:
    if rows.numel() == 0:
        return
    # A store has no mask. So a row that is outside repeats one that is inside, or else the cache.
    source = torch.arange(len(rows), device=rows.device).where(inside, inside.int().argmax())
    heads, dims = (torch.arange(cache.shape[d], device=rows.device) for d in (1, 3))
    places = pages[source, None, None], heads[:, None], slots[source, None, None], dims
    base, index = _in_base(cache, places)
    base.index_put_(index, rows[source, :, 0].where(inside.any(), base[index]))


def _in_base(view: Tensor, index: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The same elements in the tensor that `view` is a view of. To store into a view of an input,
    Inductor would copy all of it."""
    from torch._higher_order_ops.auto_functionalize import get_base

    base = get_base(view)
    if base is None:
        return view, index
    # Inductor takes a bare storage_offset() for 0, but gets arithmetic on one right.
    offsets: Any = view.storage_offset() - 1 - base.storage_offset()
    for positions, stride in zip(index, view.stride()):
        offsets = positions * stride + offsets
    offsets = offsets + 1
    in_base = [torch.zeros_like(offsets)] * base.dim()
    for d in sorted(range(base.dim()), key=base.stride, reverse=True):
        if base.shape[d] > 1:
            in_base[d], offsets = offsets // base.stride(d), offsets % base.stride(d)
    return base, tuple(in_base)
