"""Makes a compiled operation write where the eager one does.

Inductor misplaces a custom operation's writes into views, and into inputs that start inside their
storage. So the operation writes into new tensors, and torch's own operations take it from there.
"""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .library import IS_FIRST_COPY, argument_names, define, ops, written_by


class _View(NamedTuple):
    """Element `i` of the view is at index `start + sum(i[d] * steps[d])` of `base`."""

    base: Tensor
    start: list[int]
    steps: list[list[int]]


def stage_writes(op: Any) -> None:
    """`op` writes all of `out` and `out_*`. Any other written argument is a cache, in which row `t`
    goes to `[pages[t], :, slots[t]]`, or to page `t` if there are no `pages`."""
    names = argument_names(op)
    outs = [names[i] for i in written_by(op) if names[i].startswith("out")]
    caches = [names[i] for i in written_by(op) if names[i] not in outs]

    def functionalize(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(names, args))
        views = {name: _as_view(given[name]) for name in caches}
        with mode:
            # The compiler drops the copy below if `out` was new too.
            staged = given | {name: given[name].new_empty(given[name].shape) for name in outs}
            if caches:
                pages, slots, inside = _places(given, caches)
                for name in caches:  # a page of one slot for each row
                    _, heads, _, head_dim = given[name].shape
                    staged[name] = given[name].new_empty(slots.shape[0], heads, 1, head_dim)
                staged.update(slots=(~inside).to(given["slots"].dtype), pages=None)
        mode.__torch_dispatch__(func, types, tuple(staged[name] for name in names), kwargs)
        with mode:
            for name in outs:
                given[name].copy_(staged[name])
            for name in caches:
                _store(given[name], views[name], staged[name], pages, slots, inside)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize)


def _places(given: dict[str, Any], caches: list[str]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's page and slot, or zeros if they are outside the caches, and which are inside."""
    shape, slots, pages = given[caches[0]].shape, given["slots"].long(), given.get("pages")
    for name in caches:
        if len(shape) != 4 or given[name].shape != shape:
            raise RuntimeError(f"{name} must have the caches' 4 sizes, got {given[name].shape}")
    if pages is None:
        pages = torch.arange(shape[0], device=slots.device)
    if pages.shape != slots.shape or pages.is_floating_point():
        raise RuntimeError(f"slots must have one page each, got {slots.shape} for {pages.shape}")
    pages = pages.long()
    inside = (pages >= 0) & (pages < shape[0]) & (slots >= 0) & (slots < shape[2])
    return pages.where(inside, 0), slots.where(inside, 0), inside


def _store(
    cache: Tensor, view: Optional[_View], rows: Tensor, pages: Tensor, slots: Tensor, inside: Tensor
) -> None:
    if rows.numel() == 0 or cache.numel() == 0:
        return
    # A store has no mask. So a row that is outside repeats one that is inside, or else the cache.
    source = torch.arange(rows.shape[0], device=rows.device).where(inside, inside.int().argmax())
    heads, dims = (torch.arange(cache.shape[d], device=rows.device) for d in (1, 3))
    index: Any = pages[source, None, None], heads[:, None], slots[source, None, None], dims
    if view is not None:  # to store into a view of an input, Inductor would copy all of it
        cache, index = view.base, _in_base(view, index)
    rows = rows[source, :, 0].where(inside.any(), cache[index])
    if cache.is_cpu:
        rows, *index = ops.unfused([rows, *index])
    cache.index_put_(tuple(index), rows)


def _in_base(view: _View, index: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    def along(d: int) -> Tensor:
        terms = (i * step[d] for i, step in zip(index, view.steps) if step[d] != 0)
        return sum(terms, torch.zeros_like(index[0]) + view.start[d])

    return tuple(map(along, range(view.base.dim())))


def _as_view(tensor: Any) -> Optional[_View]:
    """None if it is no view, or not a plain slice of its base's dimensions."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    base = get_base(tensor)
    if base is None or base.dtype != tensor.dtype:
        return None
    # After a write, the strides and offsets of these two no longer agree. Their values' do.
    part, whole = tensor.from_functional(), base.from_functional()
    if not torch._C._is_alias_of(part, whole):  # type: ignore[attr-defined]
        return None
    # Offsets at run time differ from those seen here, so none may enter the graph.
    with disable_proxy_modes_tracing():
        offset = part.storage_offset() - whole.storage_offset()
        strides = [stride if size > 1 else 0 for size, stride in zip(part.shape, part.stride())]
        indices: Any = [_as_index(distance, whole) for distance in (offset, *strides)]
        if any(index is None for index in indices):
            return None
        start, *steps = indices
        for d, limit in enumerate(whole.shape):
            if start[d] + sum((n - 1) * step[d] for n, step in zip(part.shape, steps)) >= limit:
                return None
    return _View(base, start, steps)


def _as_index(distance: Any, tensor: Tensor) -> Optional[list[int]]:
    """Of the element that lies so far from the first, in constants and the graph's own inputs."""
    index = [0] * tensor.dim()
    for d in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if tensor.shape[d] > 1 and distance >= tensor.stride(d) > 0:
            count = distance // tensor.stride(d)
            distance -= count * tensor.stride(d)
            if isinstance(count, int) or count.node.expr.is_number:
                count = int(count)
            elif not count.node.expr.is_symbol:
                return None
            index[d] = count
    return index if distance == 0 else None


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


# Where torch 2.10's Inductor fuses a store with other work on the CPU, it may move the store ahead
# of what must come first. It cannot fuse through an operation of ours.
if IS_FIRST_COPY:
    torch.library.register_fake(
        define("unfused", "(Tensor[] tensors) -> Tensor[]", _copies), _copies
    )
