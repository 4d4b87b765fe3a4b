"""What calling a module must amount to, before code may read its weights and never call it."""

import inspect
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Optional

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from .origins import Origin, has_the_code_of, is_from, is_our_layer, origin, unwrap


class Kind(NamedTuple):
    """A module that runs one of `forwards`, which use its `attributes` and nothing else of it."""

    forwards: tuple[Origin, ...]
    attributes: tuple[str, ...] = ()
    layer: Optional[str] = None  # which of our layers computes the same


LINEAR = Kind((origin("torch.nn.modules.linear", "Linear.forward"),), ("weight", "bias"), "Linear")
PACKED_LINEAR = Kind((origin("_transformers.packed", "PackedLinear.forward"),), ("weight", "bias"))
PACKED_EXPERTS = Kind((origin("_transformers.packed", "PackedExperts.forward"),))
EMBEDDING = Kind((origin("torch.nn.modules.sparse", "Embedding.forward"),), ("weight", "max_norm"))
SILU = Kind(
    (
        origin("transformers.activations", "SiLUActivation.forward"),
        origin("torch.nn.modules.activation", "SiLU.forward"),
    )
)

OUR_METHOD = "qwen3_kernels"  # the quant_method of a model whose weights we have kept packed

TORCH_CALL = origin("torch.nn.modules.module", "Module._wrapped_call_impl")
# transformers leaves these in place, idle, after a call with output_hidden_states.
_CAPTURING_HOOK = origin(
    "transformers.utils.output_capturing",
    "install_output_capuring_hook.<locals>.output_capturing_hook",
)


class StandIn:
    """What `patch` puts in place of a module's method. It is copied and pickled with it."""

    name: str

    def __init__(self, module: Any) -> None:
        self.module, self.replaced = module, vars(module).get(self.name)
        self.is_active = True
        vars(module)[self.name] = self

    def remove(self) -> None:
        self.is_active = False  # for one that has been wrapped since
        state = vars(self.module)
        if state.get(self.name) is self:
            del state[self.name]
            if self.replaced is not None:
                state[self.name] = self.replaced

    @property
    def original(self) -> Any:
        return self.replaced or MethodType(getattr(type(self.module), self.name), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)


def is_transformers(thing: object, name: str) -> bool:
    """Whether `thing` is exactly transformers' class of this name: a subclass may act otherwise."""
    return type(thing).__name__ == name and type(thing).__module__.startswith("transformers.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Not sharded, quantised or otherwise a subclass."""
    return type(tensor) is nn.Parameter or type(tensor) is torch.Tensor


def computes(function: Any, kind: Kind) -> bool:
    for forward in kind.forwards:
        if is_from(function, forward):
            return True
    return kind.layer is not None and is_our_layer(function, kind.layer)


def is_bare(module: Any, kind: Kind) -> bool:
    """Whether a call of `module`, and its backward, run the forward of `kind` and no more.

    torch.compile traces this.
    """
    if not isinstance(module, nn.Module) or not is_from(type(module).__call__, TORCH_CALL):
        return False
    if (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    ):
        return False
    forward: Any = module.forward
    if type(forward) is not MethodType:
        return False
    if "forward" in module.__dict__ and forward.__self__ is not module:
        return False
    return computes(forward.__func__, kind)


def runs_its_own_forward(module: nn.Module) -> bool:
    """Whether it runs one of our layers, or the forward written in the class that names a layer."""
    forward = unwrap(module.forward, module)
    if is_our_layer(forward, getattr(module, "kernel_layer_name", "")):
        return True
    classes = type(module).__mro__
    named = next((cls for cls in classes if "kernel_layer_name" in vars(cls)), classes[0])
    author = next(cls for cls in named.__mro__ if "forward" in vars(cls))
    return (
        type(forward) is FunctionType
        and forward.__globals__.get("__name__") == author.__module__
        and forward.__qualname__ == f"{author.__qualname__}.forward"
        and not hasattr(forward, "__wrapped__")
    )


def _require_grad(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    output.requires_grad_(True)


def changes_no_value(forward_hook: Any) -> bool:
    # Gradient checkpointing, PEFT and many training scripts each have their own _require_grad.
    return is_from(forward_hook, _CAPTURING_HOOK) or has_the_code_of(forward_hook, _require_grad)
