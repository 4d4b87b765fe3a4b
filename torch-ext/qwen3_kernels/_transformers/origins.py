"""Telling a library's own function from one that was put in its place.

A function is known by the file that its code was compiled from. functools.wraps does not copy that,
and it holds whether a patch came before this package was imported or after.
"""

import inspect
import os
from types import FunctionType, MethodType
from typing import Any, NamedTuple


class Origin(NamedTuple):
    file: str  # the end of its path
    name: str  # its __qualname__


def _file(module: str) -> str:
    return module.replace(".", os.sep) + ".py"


def origin(module: str, name: str) -> Origin:
    return Origin(_file(module), name)


# The files of decorators that rename or record arguments, set the grad mode, or compile. The one
# in `moe` chooses among functions, which are checked by themselves.
_NEUTRAL_DECORATORS = (
    _file("torch._dynamo.eval_frame"),
    _file("torch._dynamo.external_utils"),
    _file("torch.utils._contextlib"),
    _file("transformers.integrations.moe"),
    _file("transformers.modeling_layers"),
    _file("transformers.modeling_rope_utils"),
    _file("transformers.utils.deprecation"),
    _file("transformers.utils.generic"),
    _file("transformers.utils.output_capturing"),
)
# kernels turns a function into a module, and routes calls to it, in order to swap it later.
_KERNELS_DECORATORS = (_file("kernels.layer.layer"), _file("kernels._internals.layer.layer"))


def is_in(function: Any, file: Any) -> bool:
    return type(function) is FunctionType and function.__code__.co_filename.endswith(file)


def _name(function: Any) -> str:
    # torch.compile can compare the code's name, which Python 3.11 added, in every release of torch.
    return getattr(function.__code__, "co_qualname", None) or function.__qualname__


def is_from(function: Any, where: Origin) -> bool:
    return is_in(function, where.file) and _name(function) == where.name


def is_our_layer(function: Any, layer: str) -> bool:
    """Of any copy of this package: kernels loads the Hub's under a module name of its own."""
    return (
        is_in(function, "layers.py")
        and _name(function) == f"{layer}.forward"
        and "qwen3_kernels" in function.__module__
    )


def unwrap(function: Any, owner: object = None) -> Any:
    """What runs inside the decorators that change no value, and any binding to `owner`."""
    while True:
        if type(function) is MethodType and function.__self__ is owner:
            function = function.__func__
        elif is_in(function, _NEUTRAL_DECORATORS) and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif is_in(function, _KERNELS_DECORATORS):
            function = getattr(function, "__wrapped__", None) or closed_over(function, "func")
        else:
            return function


def closed_over(function: Any, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    return cells[name].cell_contents if name in cells else None


def has_the_code_of(function: Any, model: Any) -> bool:
    """Whether it is `model` but for its names. `model` reads nothing besides its arguments."""
    return type(function) is FunctionType and all(
        getattr(function.__code__, part) == getattr(model.__code__, part)
        for part in ("co_code", "co_consts", "co_names", "co_argcount")
    )


def describe(function: Any) -> str:
    """Where to look for it, for an error's message."""
    if inspect.ismethod(function):
        return f"a method of another {type(function.__self__).__name__}"
    function = getattr(function, "func", function)  # of a functools.partial
    if type(function) is FunctionType:
        code = function.__code__
        return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
    return f"a {type(function).__module__}.{type(function).__name__}"
