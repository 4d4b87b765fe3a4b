"""Reading the modules that multiply by weights: plain or packed, alone or as experts."""

import os
from typing import Any, Union

import torch
from torch import Tensor, nn

from .._engine.weights import Linear, Mixture, Mlp
from .._functional.quantized import BLOCK, QuantizedWeight, Weight, count_blocks
from .adapters import is_lora, read_lora, read_parameter_lora
from .architectures import Architecture
from .inspector import Inspector, State, uncompiled
from .modules import LINEAR, PACKED_EXPERTS, PACKED_LINEAR, SILU, Kind, is_plain
from .origins import closed_over, describe, is_from, origin, unwrap
from .packed import held
from .refusal import refuse

_FP8, _MOE = "transformers.integrations.finegrained_fp8", "transformers.integrations.moe"
_FP8_LINEAR = Kind((origin(_FP8, "FP8Linear.forward"),), ("weight", "weight_scale_inv", "bias"))
_FP8_EXPERTS = Kind((origin(_FP8, "FP8Experts.forward"),), ("gate_up_proj", "down_proj", "act_fn"))
_GATES = origin(_MOE, "_default_apply_gate"), origin(_FP8, "FP8Experts._apply_gate")
_INTEGRATIONS = os.path.join("transformers", "integrations", "")
# Each of these, where a module has it, makes its experts compute something else.
_UNSET_IN_EXPERTS = (
    "has_bias",
    "is_transposed",
    "has_post_expert_norm",
    "_is_expert_parallel",
    "limit",
    "swiglu_alpha",
    "gate_softcap",
)


class Projections:
    def __init__(self, kinds: Architecture, inspector: Inspector) -> None:
        self._kinds, self._inspector = kinds, inspector
        self._open, self._weight, self._name = inspector.open, inspector.weight, inspector.name

    def linear(self, module: nn.Module) -> Linear:
        module, adapters = read_lora(module, self._inspector) if is_lora(module) else (module, ())
        weight: Any
        if (name := type(module).__name__) == "PackedLinear":
            state, weight = self._open(module, PACKED_LINEAR), self._held(module, "weight")
        elif name == "FP8Linear":
            state = self._open(module, _FP8_LINEAR)
            weight = self._fp8(state, "weight")
        else:
            state = self._open(module, LINEAR)
            weight = self._weight(state)
        bias = None if state["_parameters"]["bias"] is None else self._weight(state, "bias")
        return Linear(weight, bias, adapters)

    def mlp(self, module: nn.Module) -> Union[Mlp, Mixture]:
        if self._kinds.sparse and "experts" in vars(uncompiled(module)).get("_modules", ()):
            return self._mixture(module)
        children = self._open(module, self._kinds.mlp)["_modules"]
        self._open(children["act_fn"], SILU)
        gate, up = self._unbiased(children["gate_proj"]), self._unbiased(children["up_proj"])
        return Mlp(gate, up, self.linear(children["down_proj"]))

    def _unbiased(self, module: nn.Module) -> Linear:
        if (linear := self.linear(module)).bias is not None:
            refuse(f"a bias on {self._name(vars(module))}")
        return linear

    def _mixture(self, module: nn.Module) -> Mixture:
        assert self._kinds.sparse
        block, router, experts = self._kinds.sparse
        children = self._open(module, block)["_modules"]
        gate, adapters = read_parameter_lora(children["gate"], self._inspector)
        state = self._open(gate, router)
        weight = Linear(self._weight(state), None, adapters.get("weight", ()))
        gate_up, down = self._experts(children["experts"], experts)
        if len(weight.weight) != len(down.weight):
            refuse(f"a router for another number of experts than it has: {self._name(state)}")
        return Mixture(weight, state["top_k"], bool(state["norm_topk_prob"]), gate_up, down)

    def _experts(self, module: nn.Module, plain: Kind) -> tuple[Linear, Linear]:
        module, adapters = read_parameter_lora(module, self._inspector)
        names = "gate_up_proj", "down_proj"
        weights: list[Any]
        if type(module).__name__ == "PackedExperts":
            state = self._open(module, PACKED_EXPERTS)
            weights = [self._held(module, name) for name in ("gate_up", "down")]
        else:
            is_fp8 = type(module).__name__ == "FP8Experts"
            state = self._open(module, _FP8_EXPERTS if is_fp8 else plain)
            self._check_experts(uncompiled(module), state)
            weights = [(self._fp8 if is_fp8 else self._weight)(state, name) for name in names]
        if adapters and any(isinstance(weight, QuantizedWeight) for weight in weights):
            refuse(f"adapters on packed experts: {self._name(state)}")
        gate_up, down = (Linear(w, None, adapters.get(n, ())) for w, n in zip(weights, names))
        return gate_up, down

    def _check_experts(self, module: Any, state: State) -> None:
        self._open(state["_modules"]["act_fn"], SILU)
        odd = [name for name in _UNSET_IN_EXPERTS if state.get(name)]
        for name in odd + [n for n in ("has_gate", "is_concatenated") if not state.get(n, True)]:
            refuse(f"experts with {name}={state[name]}: {self._name(state)}")
        gate = unwrap(module._apply_gate, module)
        if not any(is_from(gate, where) for where in _GATES):
            refuse(f"a replaced _apply_gate in {self._name(state)} ({describe(gate)})")
        name = state["config"]._experts_implementation
        function = (closed_over(type(module).forward, "experts_interface") or {}).get(name)
        code = getattr(unwrap(function), "__code__", None)
        if function is not None and not (code and _INTEGRATIONS in code.co_filename):
            refuse(f"the experts function registered as {name!r} ({describe(function)})")

    def _held(self, module: Any, name: str) -> QuantizedWeight:
        for part in name, f"{name}_scales":
            self._packed_part(vars(module), part)
        return held(module, name, self._inspector.dtype)

    def _fp8(self, state: State, name: str) -> Weight:
        """As transformers holds it."""
        if state["_parameters"][name].itemsize > 1:
            return self._weight(state, name)
        codes, scales = (self._packed_part(state, part) for part in (name, f"{name}_scale_inv"))
        if state["activation_scheme"] != "dynamic":
            refuse(f"static activation scales: {self._name(state)}")
        blocks = (*codes.shape[:-2], *(count_blocks(size, BLOCK) for size in codes.shape[-2:]))
        if (
            codes.dtype != torch.float8_e4m3fn
            or tuple(state["block_size"] or ()) != (BLOCK, BLOCK)
            or scales.shape != blocks
        ):
            refuse(f"other FP8 weights than e4m3 in blocks of 128 x 128: {self._name(state)}")
        return QuantizedWeight(codes, scales.float(), codes.shape[-1], BLOCK, self._inspector.dtype)

    def _packed_part(self, state: State, name: str) -> Tensor:
        tensor = state["_parameters"][name]
        if not is_plain(tensor) or tensor.device != self._inspector.device:
            where = f"{self._name(state)}.{name}"
            refuse(f"weights that are sharded, offloaded or on several devices: {where}")
        return tensor.detach()
