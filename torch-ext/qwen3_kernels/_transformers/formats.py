"""The formats of packed checkpoints: which settings we run, and how each stores a weight."""

from typing import Any, NamedTuple, NoReturn, Optional

import torch
from torch import Tensor

from .._functional.quantized import (
    BLOCK,
    RUN,
    QuantizedWeight,
    count_blocks,
    pack_codes,
    pack_scales,
)
from .checkpoint import FLOATS, Checkpoint

_CODES_IN_A_WORD = 8
_WHOLE_ROW = -1  # as a group size


def refuse_loading(cause: str) -> NoReturn:
    raise NotImplementedError(f"from_pretrained does not support {cause}")


class Source(NamedTuple):
    """Where one weight is stored, and what it is to become."""

    checkpoint: Checkpoint
    prefix: str
    rows: int
    columns: int
    device: torch.device
    dtype: torch.dtype

    def has(self, part: str) -> bool:
        return f"{self.prefix}.{part}" in self.checkpoint.entries

    def read(self, part: str, dtypes: tuple[str, ...], *shape: int) -> Tensor:
        return self.checkpoint.read(f"{self.prefix}.{part}", dtypes, shape, self.device)

    def words(self, part: str, *shape: int) -> Tensor:
        return self.read(part, ("I32",), *shape)


class Format:
    """Made from a `quantization_config`, whose other settings it refuses."""

    parts: tuple[str, ...]  # the tensors that only a packed weight has

    def is_packed(self, checkpoint: Checkpoint, prefix: str) -> bool:
        return any(f"{prefix}.{part}" in checkpoint.entries for part in self.parts)

    def read(self, source: Source) -> QuantizedWeight:
        raise NotImplementedError


class Fp8(Format):
    parts = ("weight_scale_inv",)

    def __init__(self, settings: dict[str, Any]) -> None:
        _require(settings, "activation_scheme", "dynamic", "static activation scales")
        _require(settings, "fmt", "e4m3", "other FP8 formats than e4m3")
        _require(settings, "weight_block_size", [BLOCK, BLOCK], "other blocks than 128 x 128")

    def is_packed(self, checkpoint: Checkpoint, prefix: str) -> bool:
        weight = checkpoint.entries.get(f"{prefix}.weight")
        return super().is_packed(checkpoint, prefix) or bool(weight and "F8" in weight.dtype)

    def read(self, source: Source) -> QuantizedWeight:
        shape = source.rows, source.columns
        codes = source.read("weight", ("F8_E4M3",), *shape)
        scales = source.read("weight_scale_inv", FLOATS, *(count_blocks(n, BLOCK) for n in shape))
        return QuantizedWeight(codes, scales.float(), source.columns, BLOCK, source.dtype)


class _Int4(Format):
    def __init__(self, group_sizes: list[Any]) -> None:
        self._group_sizes = group_sizes
        for size in group_sizes:
            if size != _WHOLE_ROW and (type(size) is not int or size < RUN or size & (size - 1)):
                refuse_loading(f"group_size={size!r}, only whole rows and powers of two from 32")

    def _block(self, source: Source, part: str, dim: int) -> int:
        """Layers may differ in their groups. The scales in `part` tell which this one has."""
        whole = max(RUN, 1 << (source.columns - 1).bit_length())
        blocks = [whole if size == _WHOLE_ROW else min(size, whole) for size in self._group_sizes]
        groups = source.checkpoint.entry(f"{source.prefix}.{part}").shape[dim : dim + 1]
        return next((b for b in blocks if [count_blocks(source.columns, b)] == groups), blocks[0])

    def _check_order(self, source: Source, part: str, block: int) -> None:
        if source.has(part):
            groups = source.read(part, ("I32", "I64"), source.columns)
            if (groups != torch.arange(source.columns, device=source.device) // block).any():
                refuse_loading(f"activation reordering, as in {source.prefix}.{part}")

    def _weight(
        self, source: Source, codes: Tensor, scales: Tensor, zeros: Tensor, block: int
    ) -> QuantizedWeight:
        """From `[N, K]` codes and `[N, groups]` scales and zero points, or larger ones."""
        packed = pack_codes(codes[: source.rows, : source.columns])
        words = pack_scales(scales, zeros[: source.rows])
        return QuantizedWeight(packed, words, source.columns, block, source.dtype)


class Awq(_Int4):
    parts = ("qweight", "qzeros", "scales")
    _PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's columns

    def __init__(self, settings: dict[str, Any]) -> None:
        _require(settings, "bits", 4, "other widths than 4 bits")
        for name in ("version", "format", "checkpoint_format"):
            _require(settings, name, "gemm", "other AWQ layouts than gemm")
        super().__init__([settings.get("group_size", BLOCK)])

    def read(self, source: Source) -> QuantizedWeight:
        block, words = self._block(source, "scales", 0), count_blocks(source.rows, _CODES_IN_A_WORD)
        groups = count_blocks(source.columns, block)
        codes, zeros = (
            _nibbles(source.words(part, length, words), self._PLACES).T
            for part, length in [("qweight", source.columns), ("qzeros", groups)]
        )
        scales = source.read("scales", FLOATS, groups, source.rows).T
        return self._weight(source, codes, scales, zeros, block)


class Gptq(_Int4):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: dict[str, Any]) -> None:
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
            refuse_loading(f"other GPTQ layouts than gptq and gptq_v2, such as Marlin's: {layout}")
        self._stores_one_less = layout == "gptq"
        self._borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
        overrides = (settings.get("dynamic") or {}).values()
        variants = [settings, *(settings | override for override in overrides if override)]
        for variant in variants:
            _require(variant, "bits", 4, "other widths than 4 bits")
            _require(variant, "rotation", None, "rotated activations")
            _require(variant, "adapter", None, "adapters inside the checkpoint")
            has_groups = variant.get("group_size") != _WHOLE_ROW
            if variant.get("desc_act") and has_groups and not variant.get("static_groups"):
                refuse_loading("activation reordering (desc_act=True)")
        super().__init__([variant.get("group_size", BLOCK) for variant in variants])

    def read(self, source: Source) -> QuantizedWeight:
        block = self._block(source, "scales", 0)
        self._check_order(source, "g_idx", block)
        groups = count_blocks(source.columns, block)
        codes = source.words("qweight", count_blocks(source.columns, _CODES_IN_A_WORD), source.rows)
        stored = source.words("qzeros", groups, count_blocks(source.rows, _CODES_IN_A_WORD))
        if self._borrows and self._stores_one_less:
            # gptqmodel subtracts from whole words, so a zero point of 0 borrows from the next.
            zeros = _nibbles(stored + 0x11111111)
        else:
            zeros = _nibbles(stored) + int(self._stores_one_less)
        scales = source.read("scales", FLOATS, groups, source.rows).T
        return self._weight(source, _nibbles(codes.T), scales, zeros.T, block)


class CompressedTensors(_Int4):
    parts = ("weight_packed", "weight_scale")
    _MIDDLE = 8  # what is added to signed values

    def __init__(self, settings: dict[str, Any]) -> None:
        _require(settings, "kv_cache_scheme", None, "a quantised KV cache")
        _require(settings, "transform_config", None, "rotated activations")
        _require(settings.get("sparsity_config") or {}, "format", "dense", "sparse weights")
        sizes, self._may_be_symmetric = [], False
        for group in (settings.get("config_groups") or {}).values():
            if not isinstance(group, dict):
                refuse_loading("config_groups that name a preset in place of their settings")
            for name in ("input_activations", "output_activations"):
                _require(group, name, None, "quantised activations or static activation scales")
            weights = group.get("weights") or {}
            _require({"num_bits": 8} | weights, "num_bits", 4, "other widths than 4 bits")
            _require(weights, "type", "int", "4-bit weights that are not integers")
            layout = {"format": group.get("format") or settings.get("format")}
            _require(layout, "format", "pack-quantized", "other layouts than pack-quantized")
            if weights.get("actorder") in (True, "group", "dynamic"):
                refuse_loading(f"activation reordering (actorder={weights['actorder']!r})")
            if (strategy := weights.get("strategy") or "group") not in ("group", "channel"):
                refuse_loading(f"strategy={strategy!r}, only group and channel")
            sizes.append(_WHOLE_ROW if strategy == "channel" else weights.get("group_size"))
            self._may_be_symmetric |= bool(weights.get("symmetric", True))
        if not sizes:
            refuse_loading("compressed-tensors without config_groups")
        super().__init__(sizes)

    def read(self, source: Source) -> QuantizedWeight:
        block, rows = self._block(source, "weight_scale", 1), source.rows
        self._check_order(source, "weight_g_idx", block)
        groups = count_blocks(source.columns, block)
        codes = source.words("weight_packed", rows, count_blocks(source.columns, _CODES_IN_A_WORD))
        scales = source.read("weight_scale", FLOATS, rows, groups)
        if self._may_be_symmetric and not source.has("weight_zero_point"):
            zeros = torch.full_like(scales, self._MIDDLE)
        else:
            stored = source.words("weight_zero_point", count_blocks(rows, _CODES_IN_A_WORD), groups)
            zeros = _nibbles(stored.T).T
        return self._weight(source, _nibbles(codes), scales, zeros, block)


FORMATS = {"fp8": Fp8, "awq": Awq, "gptq": Gptq, "compressed-tensors": CompressedTensors}


def _require(settings: dict[str, Any], name: str, wanted: Any, others: str) -> None:
    """The setting may be absent. If None is wanted, it may be anything empty."""
    found = settings.get(name, wanted)
    found = found.lower() if isinstance(found, str) else found
    if (found or None) != wanted:
        refuse_loading(f"{others} ({name}={found!r})")


def _nibbles(words: Tensor, places: Optional[tuple[int, ...]] = None) -> Tensor:
    """Of each int32 in turn, along the last dimension: lowest first, or in the order given."""
    halves = words.contiguous().flatten().view(torch.uint8).view(*words.shape, 4)
    out = halves.new_empty(*words.shape, _CODES_IN_A_WORD)
    for column, place in enumerate(places or range(_CODES_IN_A_WORD)):
        out[..., column] = halves[..., place // 2] >> place % 2 * 4 & 15
    return out.flatten(-2)
