"""PEFT's models, and its LoRA layers."""

from typing import Any

from torch import Tensor, nn

from .._engine.weights import Adapter
from .inspector import Inspector, uncompiled
from .modules import LINEAR, Kind, is_plain
from .origins import origin
from .refusal import refuse

_LORA = Kind((origin("peft.tuners.lora.layer", "Linear.forward"),))
_PARAMETER_LORA = Kind((origin("peft.tuners.lora.layer", "ParamWrapper.forward"),))
_IDENTITY = Kind((origin("torch.nn.modules.linear", "Identity.forward"),))
_DROPOUT = Kind((origin("torch.nn.modules.dropout", "Dropout.forward"),))


def without_wrappers(model: Any) -> Any:
    """The transformers model inside a compiled one, or a PEFT one that only replaces modules."""
    model = uncompiled(model)
    if (
        type(model).__module__ == "peft.peft_model"
        and not model.active_peft_config.is_prompt_learning
    ):
        return uncompiled(model.get_base_model())
    return model


def is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer"


def read_parameter_lora(
    module: Any, inspector: Inspector
) -> tuple[nn.Module, dict[str, tuple[Adapter, ...]]]:
    """The router or the experts inside any wrappers, and what those add to each parameter."""
    found: dict[str, tuple[Adapter, ...]] = {}
    while is_lora(module):
        inner, adapters = read_lora(module, inspector, _PARAMETER_LORA)
        if adapters and module.get_param().dim() == 3:
            if not getattr(module, "_did_swap_in_out_features", False):
                refuse("adapters on experts in the transposed layout of an older PEFT")
            count = module.num_experts
            adapters = tuple(
                Adapter(
                    down.unflatten(0, (count, -1)),
                    up.unflatten(1, (-1, count)).permute(2, 0, 1),
                    scale,
                )
                for down, up, scale in adapters
            )
        if adapters:
            found[module.parameter_name] = found.get(module.parameter_name, ()) + adapters
        module = inner
    return module, found


def read_lora(
    module: Any, inspector: Inspector, kind: Kind = _LORA
) -> tuple[nn.Module, tuple[Adapter, ...]]:
    """The layer that it wraps, and what it adds to that."""
    state = inspector.open(module, kind)
    children = state["_modules"]
    if module.disable_adapters and module.merged:
        module.unmerge()  # as its forward would
    if module.disable_adapters or module.merged:
        return children["base_layer"], ()

    def weight(part: str, name: str) -> Tensor:
        linear = inspector.open(children[part][name], LINEAR)
        tensor, bias = linear["_parameters"]["weight"], linear["_parameters"]["bias"]
        if bias is not None or not is_plain(tensor) or tensor.device != inspector.device:
            refuse(f"an adapter that is biased, sharded or offloaded: {inspector.name(linear)}")
        return tensor

    adapters = []
    for name in module.active_adapters:
        if name not in children["lora_A"]:
            continue
        if variant := state["lora_variant"].get(name):
            refuse(f"adapters other than plain LoRA: {type(variant).__name__}")
        dropout = children["lora_dropout"][name]
        is_dropout = isinstance(dropout, nn.Dropout)
        if (
            inspector.open(dropout, _DROPOUT if is_dropout else _IDENTITY).get("p")
            and dropout.training
        ):
            refuse("training mode with lora_dropout")
        adapters.append(
            Adapter(weight("lora_A", name), weight("lora_B", name), state["scaling"][name])
        )
    return children["base_layer"], tuple(adapters)
