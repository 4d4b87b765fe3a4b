"""Fits the native operations to autograd and torch.compile.

Give each to `operation` once, at import, and call what that returns:

    _rotate = operation("qk_norm_rope")  # writes into its arguments, and returns nothing
    _attend = operation("attention", lambda q, *rest: q.new_empty(q.shape))

All else is read from the schema:
- A derivative through it raises. One that has a derivative is called from an autograd.Function, and
  one for inference calls `refuse_grad` first, to say so early.
- What it writes gets a new version, and lands in the same place when compiled. For that, writes.py
  knows arguments by the names `out`, `out_*`, `slots` and `pages`.
- Its floats may vary without recompiling, and one tensor on the meta device is an error.

The check for derivatives also guards the raw `ops.<name>`, for some microseconds a call. Code that
calls those in a loop skips it, inside `with below_autograd():` or torch.inference_mode().
"""

import re
from typing import Any, Optional

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import library
from .derivatives import needs_grad, refuse_derivatives
from .library import IS_FIRST_COPY, Function, below_autograd, ops
from .writes import stage_writes


def _no_outputs(*args: Any) -> None:
    pass


def operation(name: str, shapes: Function = _no_outputs) -> Function:
    """The function that calls `ops.<name>`. `shapes` makes empty outputs from the arguments."""
    op = getattr(ops, name).default
    if IS_FIRST_COPY:
        _register(op, shapes)
    return _caller(op, op._op, shapes)


def kernel_or_torch(name: str, run: Function) -> Function:
    """As `operation`, for one that returns False where it has no kernel. `run` calls it, and else
    torch. The compiler cannot follow that branch, so it gets `run` as one operation."""
    op, whole = getattr(ops, name).default, f"{name}_or_torch"
    if IS_FIRST_COPY:
        _register_shapes(op, lambda *args: True)
        refuse_derivatives(op)
        signature = library.signature_of(op).replace("-> bool", "-> ()")
        _register(library.define(whole, signature, run), _no_outputs)
    return _caller(getattr(ops, whole).default, run, _no_outputs)


def is_direct(*args: Any) -> bool:
    """Whether a call may go `below_autograd`, because no derivative or compiler needs it."""
    if is_compiling() or forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        return False
    for arg in args:  # a call of `needs_grad` would double this function's time
        if getattr(arg, "requires_grad", False):
            return not torch.is_grad_enabled()
    return True


def refuse_grad(name: str, *tensors: Optional[Tensor]) -> None:
    if needs_grad(*tensors):
        raise RuntimeError(
            f"{name} has no gradient, and got a tensor that requires one: "
            "call it under torch.no_grad()"
        )


def check_out(out: Tensor, *inputs: object) -> None:
    if needs_grad(out, *inputs):
        raise RuntimeError(
            "out must be None when gradients are needed, got a tensor: "
            "leave it out, or call under torch.no_grad()"
        )


def distinct(*tensors: Any) -> list[Any]:
    """For an autograd.Function, to which the compiler will not give the same tensor twice."""
    return [
        t.view_as(t) if isinstance(t, Tensor) and any(t is other for other in tensors[:i]) else t
        for i, t in enumerate(tensors)
    ]


def _register(op: Any, shapes: Function) -> None:
    _register_shapes(op, shapes)
    refuse_derivatives(op)
    if library.written_by(op):
        stage_writes(op)


def _register_shapes(op: Any, shapes: Function) -> None:
    names = library.argument_names(op)

    def without_data(*args: Any) -> Any:
        """For the compiler. It is also what runs when any one tensor is on the meta device."""
        named = [(n, t) for n, a in zip(names, args) for t in (a if isinstance(a, list) else [a])]
        devices = [(name, t.device.type) for name, t in named if isinstance(t, Tensor)]
        meta = [name for name, device in devices if device == "meta"]
        if 0 < len(meta) < len(devices):
            raise RuntimeError(f"{meta[0]} must hold data like the others, got a meta tensor")
        return shapes(*args)

    torch.library.register_fake(op, without_data)


def _caller(op: Any, run: Function, shapes: Function) -> Function:
    traced, written = _with_varying_floats(op, run, shapes), library.written_by(op)

    def call(*args: Any) -> Any:
        if not is_direct(*args):
            return traced(*args) if is_compiling() else op(*args)
        with below_autograd():
            result = run(*args)
        if written:
            torch.autograd.graph.increment_version([args[i] for i in written])
        return result

    return call


def _with_varying_floats(op: Any, run: Function, shapes: Function) -> Function:
    """The compiler makes a graph for each value of an operation's float. So one that it has left
    symbolic travels in a CPU tensor, to an operation that CUDA graphs leave out."""
    floats, name = library.floats_of(op), f"{library.name_of(op)}_varying"
    if not floats:
        return op

    def converted(convert: Function, args: Any) -> list[Any]:
        return [convert(a) if i in floats and a is not None else a for i, a in enumerate(args)]

    def run_on_numbers(*args: Any) -> Any:
        return run(*converted(float, args))

    if IS_FIRST_COPY:
        signature = re.sub(r"\bfloat\b", "Tensor", library.signature_of(op))
        tags = (torch.Tag.cudagraph_unsafe,)
        _register(library.define(name, signature, run_on_numbers, tags), shapes)
    varying = getattr(ops, name).default

    def traced(*args: Any) -> Any:
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if all(args[i] is None or has_static_value(args[i]) for i in floats):
            return op(*args)
        one = torch.ones((), dtype=torch.float64, device="cpu")
        return varying(*converted(lambda number: one * number, args))

    return traced
