"""Loads the compiled library, and makes its operations traceable by torch.compile."""

import pkgutil
from pathlib import Path
from typing import Any, Callable, Optional, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

# The library's name is also the namespace of its operations.
_NAMESPACE = next(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent.parent)])
    if module.name.startswith("_qwen3_kernels_")
)
ops: Any = getattr(torch.ops, _NAMESPACE)

# One build can reach a process twice, from pip and from the Hub. Registering its operations again
# would abort the process, so the second copy uses the first one's.
_IS_FIRST_COPY = not hasattr(ops, "rmsnorm")
if _IS_FIRST_COPY:
    from .. import _ops  # type: ignore[attr-defined]  # noqa: F401


def shapes_of(name: str) -> Callable[[_F], _F]:
    """Registers the decorated function as the one that gives an operation's output shapes."""

    def register(fake: _F) -> _F:
        if _IS_FIRST_COPY:
            torch.library.register_fake(f"{_NAMESPACE}::{name}", fake)
        return fake

    return register


def kernel_or_torch(name: str, *, writes: tuple[str, ...] = ("out",)) -> Callable[[_F], _F]:
    """Makes the decorated function call the operation `name`, and run its own body only if that,
    having checked the arguments, reports that it has no kernel for them."""

    def decorate(in_torch: _F) -> _F:
        kernel = getattr(ops, name).default

        def run(*args: Any) -> None:
            if not kernel(*args):
                with torch.no_grad(), torch.autocast(args[0].device.type, enabled=False):
                    in_torch(*args)

        # The compiler cannot follow that branch, so it gets both sides as one operation.
        whole = f"{name}_or_torch"
        if _IS_FIRST_COPY:
            schema = torch.library.infer_schema(in_torch, mutates_args=writes)
            torch.library.define(f"{_NAMESPACE}::{whole}", schema)
            torch.library.impl(f"{_NAMESPACE}::{whole}", ("cpu", "cuda"), run)
        shapes_of(whole)(lambda *args: None)
        traceable = getattr(ops, whole).default

        def call(*args: Any) -> None:
            (traceable if torch.compiler.is_compiling() else run)(*args)

        return cast(_F, call)

    return decorate


def needs_grad(*tensors: Optional[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def prepare_out(out: torch.Tensor, *inputs: Optional[torch.Tensor]) -> None:
    """Keeps autograd right when `out` is about to be written, as torch's own out= does."""
    if needs_grad(out, *inputs):
        raise RuntimeError(
            "out must be None when gradients are needed, got a tensor: "
            "leave it out, or call under torch.no_grad()"
        )
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
