"""Reading a transformers model's weights, having established that the step computes what it does.

Each method of `_Reader` describes one kind of module: its code, its children, and the settings
that its forward reads. Anything else is refused by name. This runs on every call, so nothing that
was altered since the last one is missed.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .._engine.weights import Body, Layer, Linear, Norm, Rope, Weights
from .._functional.quantized import Weight
from . import architectures
from .inspector import Inspector, State, uncompiled
from .modules import EMBEDDING, OUR_METHOD
from .projections import Projections
from .refusal import refuse

# The first whose generate has `_prefill` and keeps `position_ids` among its arguments.
_OLDEST_TRANSFORMERS = (5, 2)


def check_transformers() -> None:
    import transformers

    found = transformers.__version__
    if tuple(int(number) for number in found.split(".")[:2]) < _OLDEST_TRANSFORMERS:
        needed = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise ImportError(f"generate needs transformers {needed} or newer, and found {found}")


def read_weights(model: Any) -> Weights:
    """Raises a Refusal unless the step gives this model's logits."""
    reader = _Reader(model, "ForCausalLM", keeps_graph=False)
    architectures.check_loop_methods(model)
    with _registered():
        return reader.model(model)


def read_body(body: Any) -> Body:
    """For the body's own forward, which has been reached, and which calls the embedding itself."""
    with _registered():
        return _Reader(body, "Model", torch.is_grad_enabled()).body(body)


def _check_quantization(settings: Any) -> None:
    if settings is not None and not isinstance(settings, dict):
        settings = vars(settings)
    if settings and (method := settings.get("quant_method")) not in ("fp8", OUR_METHOD):
        name = getattr(method, "value", method)
        refuse(f"quantised weights ({name}) that qk.from_pretrained did not load")


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    try:
        yield
    except KeyError as missing:
        refuse(f"a module whose {missing} was deleted, or is not registered with it")


class _Reader:
    def __init__(self, model: Any, suffix: str, keeps_graph: bool) -> None:
        self._kinds, self._keeps_graph = architectures.architecture_of(model, suffix), keeps_graph
        _check_quantization(getattr(model.config, "quantization_config", None))
        self._inspector = inspector = Inspector(model, keeps_graph)
        architectures.check_functions(self._kinds, inspector)
        self._open, self._weight, self._name = inspector.open, inspector.weight, inspector.name
        projections = Projections(self._kinds, inspector)
        self._linear, self._mlp = projections.linear, projections.mlp
        self._config: Any = None  # the body's
        self._checked_config: Any = None  # the last whose attention function was checked
        self._heads = (0, 0, 0)  # the first layer's heads, kv_heads and head_dim

    def model(self, module: nn.Module) -> Weights:
        parts = self._open(module, self._kinds.model)["_modules"]
        embedding = self._open(parts["model"], self._kinds.body)["_modules"]["embed_tokens"]
        body, head = self.body(uncompiled(parts["model"])), self._linear(parts["lm_head"])
        if head.adapters:
            refuse("an adapter on lm_head")
        return Weights(self._embedding(embedding), body, head)

    def body(self, module: nn.Module) -> Body:
        self._inspector.check_class(module, self._kinds.body)
        self._config, children = module.config, vars(module)["_modules"]
        self._check_mask()
        layers, norm = self._layers(children["layers"]), self._norm(children["norm"])
        rope = self._rope(children["rotary_emb"])
        return Body(layers, norm, rope, *self._heads, self._inspector.compute_dtype)

    def _check_mask(self) -> None:
        config = self._config
        if not getattr(config, "is_causal", True):
            refuse("attention that is not causal (config.is_causal)")
        # Without layer types, transformers' cache takes a window from the config for every layer.
        if layer_types := getattr(config, "layer_types", None):
            has_window = set(layer_types) != {"full_attention"}
        else:
            names = ("sliding_window", "attention_chunk_size")
            has_window = any(getattr(config, name, None) is not None for name in names)
        if has_window:
            refuse("sliding-window attention")

    def _embedding(self, module: nn.Module) -> Tensor:
        state = self._open(module, EMBEDDING)
        if state["max_norm"] is not None:
            refuse(f"max_norm on {self._name(state)}")
        return self._weight(state)

    def _layers(self, modules: nn.Module) -> list[Layer]:
        if type(modules) is not nn.ModuleList:
            refuse(f"layers in a {type(modules).__name__}, only in a ModuleList")
        count = self._config.num_hidden_layers
        if not 0 < count <= len(modules):
            refuse(f"{len(modules)} layers where config.num_hidden_layers is {count}")
        return [self._layer(module, index) for index, module in zip(range(count), modules)]

    def _layer(self, module: nn.Module, index: int) -> Layer:
        state = self._open(module, self._kinds.layer)
        checkpoints = (
            self._keeps_graph and state["training"] and state.get("gradient_checkpointing")
        )
        children = state["_modules"]
        return Layer(
            self._norm(children["input_layernorm"]),
            *self._attention(children["self_attn"], index),
            self._norm(children["post_attention_layernorm"]),
            self._mlp(children["mlp"]),
            state["_gradient_checkpointing_func"] if checkpoints else None,
        )

    def _attention(
        self, module: nn.Module, index: int
    ) -> tuple[Linear, Linear, Linear, Optional[Norm], Optional[Norm], float, Linear]:
        """A Layer's fields from `q` to `o`."""
        state = self._open(module, self._kinds.attention)
        self._check_attention_settings(state, index)
        children = state["_modules"]
        q, k = self._linear(children["q_proj"]), self._linear(children["k_proj"])
        v, o = self._linear(children["v_proj"]), self._linear(children["o_proj"])
        self._check_heads(state, q.weight, k.weight)
        q_norm = k_norm = None
        if self._kinds.has_qk_norm:
            q_norm, k_norm = self._norm(children["q_norm"]), self._norm(children["k_norm"])
            if q_norm.eps != k_norm.eps:
                refuse(f"a q_norm and a k_norm of different eps in {self._name(state)}")
        return q, k, v, q_norm, k_norm, state["scaling"], o

    def _check_attention_settings(self, state: State, index: int) -> None:
        if state["layer_idx"] != index:
            refuse(
                "layers that were removed, repeated or reordered without renumbering: "
                f"layer {index} has layer_idx {state['layer_idx']}"
            )
        if not state["is_causal"]:
            refuse(f"attention that is not causal ({self._name(state)}.is_causal)")
        if state.get("sliding_window") is not None:
            refuse(f"sliding-window attention ({self._name(state)}.sliding_window)")
        if state["training"] and state["attention_dropout"]:
            refuse("training mode with dropout (call model.eval())")
        if (config := state["config"]) is not self._checked_config:
            names = config._attn_implementation, self._config._attn_implementation
            architectures.check_attention_function(self._kinds, *names)
            self._checked_config = config
        if "_kernel_funcs" in state:  # kernels gives each layer a rotation of its own to swap
            for rotation in state["_kernel_funcs"].values():
                self._open(rotation, self._kinds.rotation)

    def _check_heads(self, state: State, q: Weight, k: Weight) -> None:
        head_dim = state["head_dim"]
        heads, kv_heads = q.shape[0] // head_dim, k.shape[0] // head_dim
        if heads != kv_heads * state["num_key_value_groups"]:
            refuse(f"num_key_value_groups that disagrees with the weights of {self._name(state)}")
        if state["layer_idx"] == 0:
            self._heads = heads, kv_heads, head_dim
        elif self._heads != (heads, kv_heads, head_dim):
            refuse(f"layers that differ in their heads: {self._name(state)}")

    def _norm(self, module: nn.Module) -> Norm:
        state = self._open(module, self._kinds.norm)
        return Norm(self._weight(state), state["variance_epsilon"])

    def _rope(self, module: nn.Module) -> Rope:
        state = self._open(module, self._kinds.rope)
        module, device = uncompiled(module), self._inspector.device
        frequencies: Any = module.inv_freq
        rope_type, scale, head_dim = state["rope_type"], state["attention_scaling"], self._heads[2]
        if frequencies.shape != (head_dim // 2,):
            refuse(f"partial rotation: RoPE turns {2 * frequencies.numel()} of {head_dim} values")
        if "dynamic" in rope_type and scale != 1:  # transformers resets it when the text grows
            refuse(f"attention_scaling={scale} with dynamic RoPE")
        follows_length = "dynamic" in rope_type or rope_type == "longrope"
        frequencies_at = _follow_length(module, device) if follows_length else None
        return Rope(frequencies.to(device, torch.float32), scale, frequencies_at)


def _follow_length(rope: Any, device: torch.device) -> Callable[[int], Tensor]:
    """Runs transformers' own update on a copy, since that update changes the module.

    Dynamic RoPE remembers the longest text it has seen, so ask in the order of the steps.
    """
    rope = copy.copy(rope)
    rope._buffers = {name: buffer.clone() for name, buffer in rope._buffers.items()}

    def frequencies_at(highest_position: int) -> Tensor:
        position = torch.full((1, 1), highest_position, device=device)
        type(rope).forward(rope, position.float(), position)
        return rope.inv_freq.to(device, torch.float32, copy=True)

    return frequencies_at
