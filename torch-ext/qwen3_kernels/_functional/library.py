"""Loads the compiled library, reads its schemas, and adds operations to it."""

import pkgutil
from pathlib import Path
from typing import Any, Callable

import torch

Function = Callable[..., Any]

# The library's name is also the namespace of its operations.
_NAMESPACE = next(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent.parent)])
    if module.name.startswith("_qwen3_kernels_")
)
ops: Any = getattr(torch.ops, _NAMESPACE)

# One build can reach a process twice, from pip and from the Hub. Registering its operations again
# would abort the process, so the second copy uses the first one's.
IS_FIRST_COPY: bool = not hasattr(ops, "rmsnorm")
if IS_FIRST_COPY:
    from .. import _ops  # type: ignore[attr-defined, unused-ignore]  # noqa: F401

below_autograd = torch._C._AutoDispatchBelowAutograd


def define(name: str, signature: str, run: Function, tags: Any = ()) -> Any:
    def kernel(*args: Any) -> Any:
        with below_autograd():
            return run(*args)

    torch.library.define(f"{_NAMESPACE}::{name}", signature, tags=tags)
    torch.library.impl(f"{_NAMESPACE}::{name}", ("cpu", "cuda"), kernel)
    return getattr(ops, name).default


def name_of(op: Any) -> str:
    return op.name().partition("::")[2]


def signature_of(op: Any) -> str:
    return "(" + str(op._schema).partition("(")[2]


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_by(op: Any) -> list[int]:
    return [i for i, argument in enumerate(op._schema.arguments) if argument.is_write]


def floats_of(op: Any) -> list[int]:
    return [i for i, argument in enumerate(op._schema.arguments) if "float" in str(argument.type)]
