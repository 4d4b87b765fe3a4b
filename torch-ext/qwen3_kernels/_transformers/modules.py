"""Telling whether a module does nothing but what its class and its weights say.

Code that reads a module's weights and never calls it must know that. The package does not import
transformers, so its classes are known by name.
"""

from typing import Optional

import torch
from torch import nn

SILU_CLASSES = ("SiLU", "SiLUActivation")


def is_transformers(thing: object, name: str) -> bool:
    """Whether `thing` is exactly transformers' class of this name: a subclass may act otherwise."""
    return type(thing).__name__ == name and type(thing).__module__.startswith("transformers.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Not sharded, quantised or otherwise a subclass."""
    return type(tensor) is nn.Parameter or type(tensor) is torch.Tensor


def alteration(module: nn.Module) -> Optional[str]:
    """What a call of `module` does besides its class's forward, if anything."""
    if "forward" in module.__dict__ and "_kernel_repo" not in module.__dict__:
        return "a wrapped forward"
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        for hook in hooks.values():
            # transformers leaves these in place, idle, after a call with output_hidden_states.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                return "a hook"
    return None
