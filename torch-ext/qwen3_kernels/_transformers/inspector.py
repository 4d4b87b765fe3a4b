"""Opening a model's modules one by one, and refusing by name any that is not of its kind."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .._functional.tensors import FLOAT_DTYPES
from .modules import TORCH_CALL, Kind, StandIn, changes_no_value, computes, is_plain
from .origins import closed_over, describe, is_from, is_in, origin, unwrap
from .refusal import refuse

# A module's __dict__. Reading it directly is several times faster than Module.__getattr__.
State = dict[str, Any]

_PACKED = ("PackedLinear", "PackedExperts", "FP8Linear", "FP8Experts")
# How torch gets from a call to the forward, and from a name to a parameter or a child.
_MACHINERY = {
    "__call__": (
        TORCH_CALL,
        origin("transformers.modeling_layers", "GradientCheckpointingLayer.__call__"),
    ),
    "_call_impl": (origin("torch.nn.modules.module", "Module._call_impl"),),
    "__getattr__": (origin("torch.nn.modules.module", "Module.__getattr__"),),
}
# Importing gptqmodel gives every model this one, which answers one name that no forward reads.
_GPTQMODEL_GETATTR = origin(
    "gptqmodel.utils.hf", "_patch_transformers_remote_code_compat.<locals>.__getattr__"
)
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_FUSED_HEAD = origin("trl.trainer.utils", "add_fused_lm_head.<locals>._fused_forward")
_AUTOCAST = origin("torch.amp.autocast_mode", "autocast_decorator").file
_OUTPUTS_TO_FP32 = origin("accelerate.utils.operations", "convert_outputs_to_fp32.<locals>.forward")


def uncompiled(module: Any) -> Any:
    """The module that was given to torch.compile, if this is its result."""
    kind = type(module)
    is_compiled = kind.__name__ == "OptimizedModule" and kind.__module__.startswith("torch.")
    return module._orig_mod if is_compiled else module


class Inspector:
    """Serves one reading of one model, so what it remembers cannot go stale."""

    def __init__(self, model: nn.Module, keeps_graph: bool) -> None:
        self._model, self._keeps_graph = model, keeps_graph
        self._classes: dict[type, Kind] = {}  # those found to be of a kind
        self._forwards: dict[Any, Kind] = {}  # likewise, functions bound to single modules
        first = next(model.parameters())
        self.dtype = self.compute_dtype = first.dtype
        self.device = first.device
        if self.dtype not in FLOAT_DTYPES or self.device.type not in ("cpu", "cuda"):
            self._check_every_weight()
        if torch.is_autocast_enabled(self.device.type):
            self._follow_autocast(torch.get_autocast_dtype(self.device.type))
        for name in _FORWARD_HOOKS + (_BACKWARD_HOOKS if keeps_graph else ()):
            for hook in getattr(torch_module, "_global" + name).values():
                refuse(f"a global hook on all modules ({describe(hook)}), which it would skip")

    def open(self, module: Any, kind: Kind) -> State:
        """The module's state, once it is established that a call runs `kind`'s forward on it."""
        if self._classes.get(type(module)) is not kind:
            if (original := uncompiled(module)) is not module:
                self._check_hooks(module)
                self._check_compiled(module, original)
                return self.open(original, kind)
            self.check_class(module, kind)
        state = module.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            self._check_hooks(module)
        if self._keeps_graph and any(state[name] for name in _BACKWARD_HOOKS):
            refuse(f"a backward hook on {self.name(state)}, which it would skip")
        if "forward" in state:
            self._check_own_forward(module, state["forward"], kind)
        return state

    def weight(self, state: State, name: str = "weight") -> Tensor:
        tensor = state["_parameters"].get(name)
        if (
            type(tensor) is not nn.Parameter
            or tensor.dtype is not self.dtype
            or tensor.device != self.device
        ):
            self._check_weight(tensor, f"{self.name(state)}.{name}")
        return tensor

    def name(self, state: State) -> str:
        """Searches the model, so it is for messages only."""
        for name, module in self._model.named_modules():
            if module.__dict__ is state:
                return name or "the model"
        return "a function of the model"

    def check_class(self, module: Any, kind: Kind) -> None:
        cls = type(module)
        if not isinstance(module, nn.Module):
            refuse(f"a model with a {cls.__name__} in place of a module")
        if not computes(forward := unwrap(cls.forward), kind):
            self._refuse_class(module, f"whose forward is {describe(forward)}", kind)
        for name, origins in _MACHINERY.items():
            if is_from(method := getattr(cls, name), _GPTQMODEL_GETATTR):
                method = closed_over(method, "original_getattr")
            if not any(is_from(method, where) for where in origins):
                self._refuse_class(module, f"whose {name} is {describe(method)}", kind)
        for name in kind.attributes:
            if hasattr(cls, name):
                self._refuse_class(module, f"whose class computes or parametrizes {name}", kind)
        self._classes[cls] = kind

    def _refuse_class(self, module: nn.Module, how: str, kind: Kind) -> NoReturn:
        found = f"{type(module).__module__}.{type(module).__name__}"
        wanted = kind.forwards[0].name.removesuffix(".forward")
        refuse(
            "adapters, quantised layers or other replaced modules: "
            f"{self.name(vars(module))} is a {found} {how}, not the original {wanted}"
        )

    def _check_hooks(self, module: nn.Module) -> None:
        after = [hook for hook in module._forward_hooks.values() if not changes_no_value(hook)]
        for hook in (*module._forward_pre_hooks.values(), *after):
            refuse(f"a hook on {self.name(vars(module))} ({describe(hook)}), which it would skip")

    def _check_own_forward(self, module: nn.Module, forward: Any, kind: Kind) -> None:
        is_bound = getattr(forward, "__self__", None) is module
        if is_bound and self._forwards.get(forward.__func__) is kind:
            return
        function = self._without_trainers(unwrap(forward, module), module)
        if not computes(function, kind):
            self._refuse_forward(module, function)
        if is_bound and function is forward.__func__:
            self._forwards[function] = kind

    def _check_compiled(self, module: nn.Module, original: nn.Module) -> None:
        function = unwrap(module.forward, original)
        if function is not original and function is not type(original).__call__:
            self._refuse_forward(module, function)

    def _refuse_forward(self, module: nn.Module, function: Any) -> NoReturn:
        self._check_every_weight()  # offloading and sharding wrap forwards, and are the true cause
        name = self.name(vars(module))
        refuse(f"a wrapped forward on {name} ({describe(function)}), which it would skip")

    def _without_trainers(self, function: Any, module: nn.Module) -> Any:
        """Accelerate wraps a model's forward in autocast, and turns its logits to fp32. TRL gives
        it one more argument, and `patch` another forward."""
        is_whole = module is self._model
        while True:
            if isinstance(function, StandIn) and function.module is module:
                function = function.original
            elif is_whole and is_from(function, _FUSED_HEAD):
                function = closed_over(function, "original_forward")
            elif is_whole and is_from(function, _OUTPUTS_TO_FP32):
                function = function.__wrapped__.model_forward
            elif is_whole and is_in(function, _AUTOCAST):
                autocast = closed_over(function, "autocast_instance")
                if autocast._enabled and autocast.device == self.device.type:
                    self._follow_autocast(autocast.fast_dtype)
                function = function.__wrapped__
            else:
                return function
            function = unwrap(function, module)

    def _follow_autocast(self, dtype: torch.dtype) -> None:
        if self.dtype not in (dtype, torch.float32):
            refuse(f"autocast to another dtype than the weights' {self.dtype}")
        self.compute_dtype = dtype

    def _check_every_weight(self) -> None:
        for prefix, module in self._model.named_modules():
            if type(module).__name__ not in _PACKED:
                for name, tensor in module.named_parameters(prefix, recurse=False):
                    self._check_weight(tensor, name)

    def _check_weight(self, tensor: Any, name: str) -> None:
        if tensor is None:
            refuse(f"weights that are not parameters: {name}")
        if not is_plain(tensor):
            refuse(f"sharded or quantised weights: {name} is a {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES:
            refuse(f"quantised or other weights in {tensor.dtype}: {name}")
        if tensor.dtype != self.dtype:
            refuse(f"weights in several dtypes: {name} is {tensor.dtype}, not {self.dtype}")
        if tensor.device != self.device or tensor.device.type not in ("cpu", "cuda"):
            refuse(
                f"weights that are offloaded or on several devices: {name} is on {tensor.device}"
            )
