"""Putting our engine into one model object, and taking it out."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._functional.gemm import gemm
from .adapters import without_wrappers
from .architectures import architecture_of
from .forward import forward
from .generate import generate
from .modules import LINEAR, PACKED_LINEAR, StandIn, computes, is_plain
from .origins import unwrap
from .packed import PackedLinear, held
from .reading import check_transformers
from .refusal import Refusal

_HEADS = ("lm_head", "score")
_ONLY_OURS = ("seeds", "output_logprobs", "presence_penalty", "frequency_penalty")
_RECORD = "_qwen3_kernels_patch"


def patch(model: Any, *, fp32_logits: bool = False) -> Any:
    """Makes this one model's `generate` and forward pass run on our kernels, and returns it.

    The forward pass has gradients, and gives `generate`'s logits, rounded to the model's dtype
    unless `fp32_logits`. What our kernels cannot do exactly runs in transformers, with one warning.
    """
    check_transformers()
    inner = without_wrappers(model)
    body = getattr(inner, "base_model", inner)
    try:
        architecture_of(body, "Model")
    except Refusal as refusal:
        raise NotImplementedError(f"patch does not support {refusal.cause}") from None
    unpatch(model)
    vars(body)[_RECORD] = _Patch(inner, body, fp32_logits)
    return model


def unpatch(model: Any) -> Any:
    """Undoes `patch`, and returns the model."""
    inner = without_wrappers(model)
    if record := vars(getattr(inner, "base_model", inner)).pop(_RECORD, None):
        record.remove()
    return model


class _Patch:
    """The stand-ins of one model."""

    def __init__(self, model: Any, body: nn.Module, fp32_logits: bool) -> None:
        self._model, self._fp32_logits = model, fp32_logits
        self._warned: set[str] = set()
        self._heads: dict[str, _Head] = {}
        self._others: list[StandIn] = [_Body(body, self)]
        if hasattr(type(model), "generate"):
            self._others.append(_Generate(model, self))
        self.follow_heads()

    def follow_heads(self) -> None:
        """A head may be replaced later, as by resize_token_embeddings."""
        for name in _HEADS:
            head = self._model._modules.get(name)
            kind = {nn.Linear: LINEAR, PackedLinear: PACKED_LINEAR}.get(type(head))
            if kind and computes(unwrap(head.forward, head), kind):
                if name in self._heads:
                    self._heads[name].remove()
                self._heads[name] = _Head(head, self._fp32_logits)

    def remove(self) -> None:
        for stand_in in (*self._others, *self._heads.values()):
            stand_in.remove()

    def warn(self, cause: str) -> None:
        # The body does not know that the model's names for its modules start with this.
        if (key := cause.replace("model.", "")) not in self._warned:
            self._warned.add(key)
            message = f"qwen3-kernels does not support {cause}, so this runs in transformers"
            warnings.warn(message, stacklevel=2)


class _OrTransformers(StandIn):
    def __init__(self, module: nn.Module, record: _Patch) -> None:
        super().__init__(module)
        self._record = record

    def ours(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @torch._disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_active:
            try:
                return self.ours(*args, **kwargs)
            except Refusal as refusal:
                if any(name in kwargs for name in _ONLY_OURS):
                    raise
                self._record.warn(refusal.cause)
        return self.original(*args, **kwargs)


class _Body(_OrTransformers):
    name = "forward"

    def ours(self, *args: Any, **kwargs: Any) -> Any:
        self._record.follow_heads()
        if self.replaced is not None:
            raise Refusal("a forward that was wrapped before the patch")
        return forward(self.module, *args, **kwargs)


class _Generate(_OrTransformers):
    name = "generate"

    def ours(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None and getattr(self.replaced, "func", None) is not generate:
            raise Refusal("a generate that was replaced before the patch")
        return generate(self.module, *args, **kwargs)


class _Head(StandIn):
    name = "forward"

    def __init__(self, module: nn.Module, fp32_logits: bool) -> None:
        super().__init__(module)
        self._dtype = torch.float32 if fp32_logits else None

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        if not self.is_active:
            return self.original(input)
        if type(self.module) is PackedLinear:
            return gemm(
                input, held(self.module, "weight", input.dtype), bias, out_dtype=self._dtype
            )
        if is_plain(weight) and weight.itemsize <= 4 and weight.device.type in ("cpu", "cuda"):
            return gemm(input, weight, bias, out_dtype=self._dtype)
        logits = self.original(input)
        return logits.to(self._dtype or logits.dtype)
