"""Our part in transformers' loading: it takes the packed weights, and leaves the rest to them."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._functional.quantized import BLOCK, QuantizedWeight
from .architectures import architecture_of
from .checkpoint import FLOATS, Checkpoint
from .formats import FORMATS, Fp8, Source, refuse_loading
from .modules import OUR_METHOD, is_transformers
from .packed import PackedExperts, PackedLinear, hold
from .refusal import Refusal

_loading = threading.RLock()


@contextlib.contextmanager
def taking_packed_checkpoints() -> Iterator[None]:
    """transformers finds a checkpoint's loader in tables, whose names cannot be registered twice.
    So meanwhile they hold ours, which pass other threads' loads on."""
    with _loading:
        table = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
        originals = {name: table[name] for name in FORMATS}
        auto.AUTO_QUANTIZER_MAPPING[OUR_METHOD] = _Quantizer
        try:
            table.update({name: _Switch(original) for name, original in originals.items()})
            yield
        finally:
            table.update(originals)


class _Switch:
    def __init__(self, original: Any) -> None:
        self._original, self._thread = original, threading.get_ident()

    def from_dict(self, settings: dict[str, Any]) -> Any:
        is_ours = threading.get_ident() == self._thread
        return _Config(settings) if is_ours else self._original.from_dict(settings)


class _Config(QuantizationConfigMixin):
    """Under a method's name of its own, so that no library looks for that format's modules."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.quant_method, self.source = OUR_METHOD, source


class _Quantizer(HfQuantizer):
    is_trainable = True  # through adapters

    def __init__(self, config: _Config, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self._format = FORMATS[config.source["quant_method"]](config.source)

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        try:
            architecture_of(model, "ForCausalLM")
        except Refusal as refusal:
            refuse_loading(f"packed weights in {refusal.cause}")
        if not all(str(file).endswith(".safetensors") for file in checkpoint_files):
            refuse_loading("packed weights in other files than safetensors")
        self._checkpoint = checkpoint = Checkpoint(checkpoint_files)
        self._packed = dict(self._stand_ins(model))
        for name, module in self._packed.items():
            module._is_hf_initialized = True  # type: ignore[assignment]
            model.set_submodule(name, module)
        self._shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
        for name in self._shapes.keys() & checkpoint.entries.keys():
            checkpoint.check(name, FLOATS, self._shapes[name])
        kinds = {re.escape(name.rpartition(".")[2]) for name in self._packed}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *(rf"(^|\.){k}\." for k in kinds)}

    def _stand_ins(self, model: Any) -> Iterator[tuple[str, nn.Module]]:
        def is_packed(prefix: str) -> bool:
            return self._format.is_packed(self._checkpoint, prefix)

        tied = model.lm_head if model.config.tie_word_embeddings else None
        for name, module in model.named_modules():
            if type(module) is nn.Linear and module is not tied and is_packed(name):
                yield name, PackedLinear(module.in_features, module.out_features, module.bias)
            elif is_transformers(module, "Qwen3MoeExperts") and is_packed(f"{name}.0.down_proj"):
                count, hidden, width = module.down_proj.shape
                if isinstance(self._format, Fp8) and width % BLOCK:
                    refuse_loading(f"FP8 experts of width {width}, only multiples of {BLOCK}")
                if model.config.hidden_act != "silu":
                    refuse_loading(f"packed experts with hidden_act={model.config.hidden_act!r}")
                yield name, PackedExperts(count, hidden, width)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, tensor in model.named_parameters():  # with a quantizer, transformers does not
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise ValueError(f"the checkpoint's tensors for {name} are missing or misshapen")
        for name, module in self._packed.items():
            norm = _norm_beside(model, name)
            if norm.is_meta:
                refuse_loading(f"offloading packed weights, such as {name}")
            source = Source(self._checkpoint, name, 0, 0, norm.device, norm.dtype)
            if isinstance(module, PackedLinear):
                self._fill_linear(module, source)
            else:
                self._fill_experts(module, source)
            self._checkpoint.release()
        model.base_model.hf_quantizer = self  # so that it refuses to be saved too
        del self._checkpoint, self._packed, self._shapes

    def _fill_linear(self, module: PackedLinear, source: Source) -> None:
        source = source._replace(rows=module.out_features, columns=module.in_features)
        hold(module, "weight", self._format.read(source))
        # Some tools write zeros for a bias that the model does not have.
        has_spare_bias = module.bias is None and source.has("bias")
        if has_spare_bias and source.read("bias", FLOATS, source.rows).any():
            raise ValueError(f"the checkpoint has {source.prefix}.bias, and its config has none")

    def _fill_experts(self, module: Any, source: Source) -> None:
        count, hidden, width = module.sizes
        for name, parts, rows, columns in [
            ("gate_up", ("gate_proj", "up_proj"), width, hidden),
            ("down", ("down_proj",), hidden, width),
        ]:
            prefixes = [f"{source.prefix}.{e}.{part}" for e in range(count) for part in parts]
            sources = [source._replace(prefix=p, rows=rows, columns=columns) for p in prefixes]
            hold(module, name, self._stack(sources, count))

    def _stack(self, sources: list[Source], count: int) -> QuantizedWeight:
        """Each expert's matrices go one under the other."""
        first = self._format.read(sources[0])
        codes, scales = (t.new_empty(len(sources), *t.shape) for t in (first.codes, first.scales))
        for index, source in enumerate(sources):
            weight = self._format.read(source) if index else first
            if weight.block != first.block:
                refuse_loading(f"experts that differ in their group_size, such as {source.prefix}")
            codes[index], scales[index] = weight.codes, weight.scales
        codes, scales = (t.view(count, -1, t.shape[-1]) for t in (codes, scales))
        return dataclasses.replace(first, codes=codes, scales=scales)


def _norm_beside(model: Any, name: str) -> torch.Tensor:
    """A weight that transformers has placed where this module belongs."""
    layer = re.match(r"model\.layers\.\d+", name)
    return model.get_submodule(f"{layer[0]}.input_layernorm" if layer else "model.norm").weight
